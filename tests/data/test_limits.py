"""The default limits, those on files in a process whose memory and processor time are capped."""

import gzip
import io
import json
import struct
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

from keras_vit import BiT, ViTConfig, data, training
from keras_vit.images import resize
from tests import files
from tests.files import put
from tests.helpers import python, tiny

pytestmark = [
    pytest.mark.any_backend,
    pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's"),
]

CAPPED = """
import json, pathlib, resource, sys, time, warnings
from keras_vit import data

def cap(megabytes, seconds):
    used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, -1))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + seconds, -1))

root, found = pathlib.Path(sys.argv[1]), {}
cap(400, 10)
for path in (root / "bombs").iterdir():
    try:
        data.load(path)
    except ValueError as error:
        found[path.name] = str(error)
cap(3000, 60)
warnings.simplefilter("error")
pixels = data.read_image(root / "phone/1.jpg")
(form,) = data.load(root / "phone").train.images.forms
found["photo"] = [pixels.shape, pixels[-1, -1].tolist(), form.is_plain]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_bombs_are_refused_and_a_200_megapixel_photo_loads(tmp_path):
    bombs, small = tmp_path / "bombs", files.jpeg()
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (1000, 1000, 10**6)}
    )
    gif = files.encoded(files.PICTURE, "GIF")
    images = {
        "png": files.png(50_000, 50_000, 8, 2, [bytes(1000)]),
        "jpeg": small.replace(
            struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, 65000, 65000), 1
        ),
        "gif": gif[:6] + b"\xff" * 4 + gif[10:],
        "npy": header.getvalue(),
    }
    for name, content in images.items():
        files.put(bombs, f"{name}/image", content=content)
    with zipfile.ZipFile(bombs / "zip", "w") as archive:
        archive.writestr("a.jpg", small)
        archive.infolist()[0].file_size = 10**12
    for name, kind in {"tar": tarfile.REGTYPE, "header": tarfile.GNUTYPE_LONGNAME}.items():
        info = tarfile.TarInfo("a.jpg")
        info.size, info.type = 10**12, kind
        (bombs / name).write_bytes(gzip.compress(info.tobuf(tarfile.GNU_FORMAT) + bytes(2048)))
    with (bombs / "csv").open("wb") as file:
        file.truncate(10**9)  # Sparse, so it takes no room.
    files.put(tmp_path, "phone/1.jpg", content=files.jpeg(Image.new("L", (16320, 12240), 90)))

    found = json.loads(python(CAPPED, tmp_path).stdout)
    assert found.pop("photo") == [[12240, 16320, 3], [90] * 3, False]  # Too large for TensorFlow.
    causes = dict.fromkeys(images, "MAX_PIXELS") | dict.fromkeys(("zip", "tar"), "ARCHIVE_BYTES")
    causes |= {"header": "damaged", "csv": "LABEL_BYTES"}
    assert {name: cause in found[name] for name, cause in causes.items()} == dict.fromkeys(
        causes, True
    ), found


def test_folders_nested_too_deep_are_refused(tmp_path):
    put(tmp_path / "tree", "a/" * 150 + "1.png")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/" * 1100 + "1.png", "")
    for name in ("tree", "a.zip"):
        with pytest.raises(ValueError, match=f"{name}.* limit of 100 levels of folders"):
            data.load(tmp_path / name)


def test_sizes_that_no_machine_has_room_for_are_refused():
    images = np.zeros((2, 16, 16, 3), "uint8")
    for call, variable in [
        (lambda: training.get_recipe(image_size=800_000), "INPUT_PIXELS"),
        (lambda: BiT(image_size=800_000), "INPUT_PIXELS"),
        (lambda: tiny(image_size=4000), "PATCHES"),
        (lambda: training.get_recipe(batch_size=10**7), "BATCH_IMAGES"),
        (
            lambda: training.train(
                None, "sample", "cifar", image_size=256, batch_size=10**5, device_batch_size=None
            ),
            "BATCH_VALUES",
        ),
    ]:
        with pytest.raises(ValueError, match=f"KERAS_VIT_MAX_{variable}"):
            call()
    assert len(next(iter(data.prepare(images, tiny(), 10**7)))) == 2  # It is one small batch.


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_a_strip_is_cut_before_it_is_enlarged(axes):
    strip = np.zeros((1, 6001, 3), "uint8")
    strip[:, 2990:3011] = 200
    strip, config = strip.transpose(axes), ViTConfig(crop_fraction=0.875)
    tracemalloc.start()
    resized = resize(strip, config)
    assert tracemalloc.get_traced_memory()[1] < 30e6
    tracemalloc.stop()
    [batch] = data.prepare(strip[None], config).as_numpy_iterator()
    assert resized.shape == (224, 224, 3) and (resized == 200).all() and (batch == 200).all()


def test_many_tags_are_never_held_as_a_full_matrix(tmp_path):
    put(tmp_path, *(f"{n}.png" for n in range(1000)))
    rows = [f"{n},{'|'.join(f't{(n * 5 + k) % 5000:04}' for k in range(10))}" for n in range(1000)]
    put(tmp_path, "a.csv", content="\n".join(["id,tags", *rows]).encode())
    dataset = data.load(tmp_path)
    model = tiny(num_layers=1, class_names=dataset.class_names, multi_label=True)
    _, labels = next(data.prepare(dataset.train, model, 3).as_numpy_iterator())
    assert str(dataset) and dataset.train.class_weights() and dataset.folds(2)
    assert dataset.train.targets.store.values.data.nbytes == 40 * len(dataset.train)
    first = int(dataset.train.paths[0].rpartition("/")[2][:-4])
    assert np.flatnonzero(labels[0]).tolist() == list(range(5 * first, 5 * first + 10))
    assert np.array_equal(labels, dataset.train.labels[:3])
