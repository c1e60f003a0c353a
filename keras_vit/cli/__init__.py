"""The `keras-vit` command. It parses arguments, calls the library and prints."""

import io
import os
import shlex
import sys
import warnings
from collections.abc import Sequence

from _keras_vit_launcher.arguments import parser
from keras_vit.cli import commands
from keras_vit.cli.predict import ReportedError

# Raised for a user's mistake or a fault of their machine, and shown without a traceback.
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, FloatingPointError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's code page may lack "±", or a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parser().parse_args(argv)
    arguments.command_line = shlex.join(["keras-vit", *(sys.argv[1:] if argv is None else argv)])
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_to_stderr(f"warning: {message}")
        try:
            getattr(commands, arguments.command)(arguments)
        except ReportedError:
            return 1
        except BrokenPipeError:  # The reader closed the pipe, as `head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            resumes = " The same command resumes the run." if arguments.command == "train" else ""
            _print_to_stderr(f"interrupted.{resumes}")
            return 130
        except Exception as error:
            if arguments.debug or not (isinstance(error, _USER_ERRORS) or _is_from_tf_data(error)):
                raise
            _print_to_stderr(f"error: {error}")
            return 1
    return 0


def _is_from_tf_data(error: Exception) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(error, tf.errors.OpError)


def _print_to_stderr(message: str) -> None:
    print(f"keras-vit: {message}", file=sys.stderr)
