import gzip
import io
import shutil
import stat
import tarfile
import types
import zipfile

import pytest

from keras_vit import data
from keras_vit.data.readers import archives
from tests import files
from tests.files import described, put

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]

IMAGE = files.jpeg()
PETS = {"train/cat/1.jpg": ("train", "cat"), "train/é/1.jpg": ("train", "é")}


def pack(path, entries):
    """`entries` are names, or a name's content."""
    entries = entries if isinstance(entries, dict) else dict.fromkeys(entries, IMAGE)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in entries.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, f"w:{path.suffix[1:].removeprefix('tar')}") as archive:
        for name, content in entries.items():
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def unpacked(cache):
    return [path for path in (cache / "archives").iterdir() if path.is_dir()]


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.bz2", ".tar.xz"])
def test_an_archive_loads_as_its_folder_and_unpacks_once(suffix, tmp_path, cache, monkeypatch):
    names = [*(f"./pets/{name}" for name in PETS), "__MACOSX/pets/train/cat/._1.jpg"]
    archive = pack(tmp_path / f"pets{suffix}", names).rename(tmp_path / "download")
    dataset = data.load(archive)
    assert described(dataset, unpacked(cache)[0] / "pets") == PETS and dataset.name == "download"
    assert list(tmp_path.iterdir()) == [archive]
    with monkeypatch.context() as patch:
        patch.setattr(archives, "_unpack", None)
        assert data.load(archive).train.paths == dataset.train.paths
    pack(tmp_path / f"new{suffix}", ["a/1.jpg", "b/1.jpg"]).replace(archive)
    assert data.load(archive).class_names == ["a", "b"]


def test_names_from_macos_and_windows(tmp_path, cache):
    archive = pack(tmp_path / "pets.zip", ["train\\cat\\1.jpg", "train/XYZ/1.jpg"])
    archive.write_bytes(archive.read_bytes().replace(b"/XYZ/", "/e\u0301/".encode()))
    assert data.load(archive).class_names == ["cat", "é"]


def test_a_competitions_download_is_read_by_its_label_file(tmp_path, cache):
    entries = dict.fromkeys(
        ["train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg"], IMAGE
    )
    entries["train.csv"] = b"id,label\n2,dog\n1,cat\n"
    entries["test.csv"] = b"id\n1\n"
    entries["sample_submission.csv"] = b"id,label\n1,dog\n"
    dataset = data.load(pack(tmp_path / "contest.zip", entries))
    assert described(dataset, unpacked(cache)[0] / "train_images") == {
        "1.jpg": ("train", "cat"),
        "2.jpg": ("train", "dog"),
    }


def test_a_label_files_images_may_be_an_archive(tmp_path, cache):
    put(tmp_path, "labels.csv", content=b"id,label\n2,dog\n1,cat\n")
    images = pack(tmp_path / "images.zip", ["images/1.jpg", "images/2.jpg"])
    assert data.load(tmp_path / "labels.csv", images=images).train.labels.tolist() == [0, 1]


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
@pytest.mark.parametrize("name", ["../out.jpg", "a/../../out.jpg", "..\\out.jpg", "{}/out.jpg"])
def test_an_entry_that_leads_out_is_refused(suffix, name, tmp_path, cache):
    archive = pack(tmp_path / f"a{suffix}", ["a/1.jpg", name.format(tmp_path)])
    with pytest.raises(ValueError, match="leads out of its folder.*out.jpg"):
        data.load(archive)
    assert not unpacked(cache) and not [*cache.rglob("*.jpg"), *tmp_path.rglob("*.jpg")]


def test_links_and_devices_are_left_out(tmp_path, cache):
    entries = {}
    for name, kind in {"a": tarfile.SYMTYPE, "h": tarfile.LNKTYPE, "f": tarfile.FIFOTYPE}.items():
        info = tarfile.TarInfo(name)
        info.type, info.linkname, entries[info] = kind, str(tmp_path), b""
    link = zipfile.ZipInfo("a")
    link.external_attr = stat.S_IFLNK << 16
    images = {"a/1.jpg": IMAGE, "b/1.jpg": IMAGE}
    tar = pack(tmp_path / "a.tar", entries | images)
    for archive in (tar, tar, pack(tmp_path / "a.zip", {link: str(tmp_path)} | images)):
        with pytest.warns(UserWarning, match="are links, devices.*'a'"):
            assert data.load(archive).class_names == ["a", "b"]
    assert not list(tmp_path.glob("*.jpg")) and not any(p.is_symlink() for p in cache.rglob("*"))


def test_a_damaged_archive_leaves_nothing_behind(tmp_path, cache):
    zipped, tar, gz = (
        pack(tmp_path / f"a.{x}", list(PETS)).read_bytes() for x in ("zip", "tar", "gz")
    )
    second = 512 + -(-len(IMAGE) // 512) * 512
    for content in (
        zipped[:-40],
        zipped[:900] + b"damage" + zipped[906:],
        tar[:900],
        tar[:second],
        tar[:second] + bytes(512) + tar[second + 512 :],
        gz[:-100],
        gz[:-8] + bytes(8),
        gzip.compress(b"id,label"),
    ):
        with pytest.raises(ValueError, match="damaged or cut short"):
            data.load(put(tmp_path, "broken", content=content) / "broken")
        assert not unpacked(cache)


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_the_limits_are_adjustable(suffix, tmp_path, cache, monkeypatch):
    archive = pack(tmp_path / f"a{suffix}", list(PETS))
    for name, size in {"ENTRIES": 2, "BYTES": 2 * len(IMAGE)}.items():
        monkeypatch.setenv(variable := f"KERAS_VIT_MAX_ARCHIVE_{name}", str(size - 1))
        with pytest.raises(ValueError, match=variable):
            data.load(archive)
        monkeypatch.setenv(variable, str(size))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="100 bytes that are free"):
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
        data.load(archive)
    assert not unpacked(cache) and len(data.load(archive).train) == 2


def test_a_workbook_is_not_taken_for_an_archive(tmp_path):
    with pytest.raises(ValueError, match="Save its sheet as CSV"):
        data.load(pack(tmp_path / "labels.zip", ["xl/workbook.xml"]))
