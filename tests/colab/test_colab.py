"""The main job under Colab's package versions. `make test-colab` builds the environment.

The tests change that environment, so they run in this order.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = Path(sysconfig.get_path("purelib"))
LINES = (ROOT / "tests/colab/versions.txt").read_text().splitlines()
COLAB = dict(line.split("==") for line in LINES if "==" in line)
PIP = ("-m", "pip", "install", "--quiet")
WHEEL = max((ROOT / "dist").glob("keras_vit-*.whl"), key=lambda path: path.stat().st_mtime)
LOADS_TFDS = "from keras_vit.data import tfds; tfds.library().core"

STAND_INS = f"""
import sys
import keras_vit
assert "site-packages" in keras_vit.__file__
sys.path.append({str(ROOT)!r})
import keras, tensorflow_datasets as tfds
from tests.colour_patches import ColourPatches
from tests.helpers import tiny

tfds.core.utils.gcs_utils._is_gcs_disabled = True
ColourPatches().download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
)
keras.utils.set_random_seed(0)
tiny().save("start.keras")
"""


def python(*arguments, folder=ROOT / "tests/colab", check=True, **environment):
    private = {"NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | private | environment,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def cells(name):
    notebook = json.loads((ROOT / "examples" / f"{name}.ipynb").read_text())
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]


def changed():
    return {name for name, version in COLAB.items() if metadata.version(name) != version}


def test_the_install_cell_replaces_only_what_breaks_tfds(tmp_path):
    assert not changed()
    shutil.copy(WHEEL, tmp_path)
    python("-c", cells("finetune_gpu")[0], folder=tmp_path)
    assert changed() == {"tensorflow-metadata"}
    assert not any(metadata.distributions(name="tensorflow"))  # Beside tensorflow-cpu.


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_the_notebook_fine_tunes_on_tfds(backend, tmp_path):
    install, check, parameters, *rest = cells("finetune_gpu")
    small = "PRESET, DATA, EPOCHS, BATCH_SIZE = 'start.keras', 'colour_patches', 8, 6"
    code = "\n".join([install, check, STAND_INS, parameters, small, *rest])
    where = {"KERAS_BACKEND": backend, "TFDS_DATA_DIR": str(tmp_path / "tfds")}
    printed = python("-c", code, folder=tmp_path, **where).stdout
    assert f"in float32, with {backend}" in printed and "Test accuracy: 1.000" in printed


def test_a_plain_pip_install_mends_tfds_too():
    python(*PIP, "--no-deps", f"tensorflow-metadata=={COLAB['tensorflow-metadata']}")
    assert 'pip install "tensorflow-metadata<1.21"' in python("-c", LOADS_TFDS, check=False).stderr

    # Colab has the CUDA build, which pip knows as "tensorflow". It is the same but for its size.
    version = COLAB["tensorflow-cpu"]
    (record := PACKAGES / f"tensorflow-{version}.dist-info").mkdir()
    text = (PACKAGES / f"tensorflow_cpu-{version}.dist-info/METADATA").read_text()
    (record / "METADATA").write_text(text.replace("Name: tensorflow_cpu", "Name: tensorflow"))
    python("-m", "pip", "uninstall", "--yes", "keras-vit")
    python(*PIP, WHEEL)
    assert changed() == {"tensorflow-metadata"} and metadata.version("tensorflow") == version
    python("-c", LOADS_TFDS)


def test_words_are_read_with_the_newest_tokenizers():
    """transformers holds the other tests to an older version, whose tokens these are."""
    python(*PIP, "--upgrade", "--no-deps", "tokenizers")
    code = (
        "from keras_vit.checkpoints import files_of, text\n"
        "print(text.token_ids(files_of('siglip_b16'), ['A photo of a cat.'])[0][:9])"
    )
    tokens = python("-c", code, KERAS_BACKEND="jax").stdout
    assert json.loads(tokens) == [262, 266, 1304, 267, 262, 266, 2783, 1, 1]
