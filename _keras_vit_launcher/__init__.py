"""The `keras-vit` executable.

It stands outside the package because importing the package imports Keras. That takes seconds,
which `--help` should not wait for, and TensorFlow's logging can only be quietened beforehand.
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from _keras_vit_launcher.arguments import parser

_COMMANDS_WITH_TENSORFLOW = ("data", "train", "evaluate", "export", "vtab", "scaling", "check")


@contextlib.contextmanager
def _quiet_start() -> Iterator[None]:
    """Holds back what native libraries print as they load, unless loading fails."""
    with tempfile.TemporaryFile() as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        except BaseException:
            captured.seek(0)
            os.write(original, captured.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)


def main() -> int:
    """Runs `keras_vit.cli.main` without TensorFlow's start-up notices."""
    arguments = parser().parse_args()
    is_quiet = os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0" and not arguments.debug
    if is_quiet:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with _quiet_start() if is_quiet else contextlib.nullcontext():
            from keras_vit import cli
            from keras_vit.backend.tf_data import tensorflow

            if arguments.command in _COMMANDS_WITH_TENSORFLOW:
                tensorflow()
    except (ImportError, ValueError) as error:
        hint = "KERAS_BACKEND picks the backend, and this package's [torch] extra installs PyTorch."
        print(f"keras-vit: error: {error} ({hint})", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return cli.main()
