import io
import sys

import numpy as np
import pytest
from PIL import Image

from keras_vit import data
from keras_vit.config.records import ModelConfig
from keras_vit.data import read_image
from keras_vit.images.reading import as_pixels
from keras_vit.images.resizing import resize
from tests import files
from tests.helpers import close, photo, pixels

pytestmark = pytest.mark.any_backend


def test_exif_orientation_is_applied(tmp_path):
    upright, exif = pixels(1, (4, 6))[0], Image.Exif()
    exif[0x0112] = 6  # To be shown, the stored picture is turned a quarter clockwise.
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    close(read_image(tmp_path / "turned.png"), upright, 0)


def test_sixteen_bits_are_scaled_and_alpha_is_laid_over_white(tmp_path):
    Image.fromarray(np.array([[0, 128 * 257, 65535]], "uint16")).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png")[0, :, 0].tolist() == [0, 128, 255]
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 51], [9, 8, 7, 255]]], "uint8")
    for image in (rgba, Image.fromarray(rgba)):
        assert read_image(image).tolist() == [[[255] * 3, [204] * 3, [9, 8, 7]]]


def test_unreadable_files_are_named(tmp_path):
    photo(64, 64).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-200])
    with pytest.raises(ValueError, match="cut.jpg: image file is truncated"):
        read_image(tmp_path / "cut.jpg")
    with pytest.raises(FileNotFoundError, match="no image at .*absent.jpg"):
        read_image(tmp_path / "absent.jpg")


def test_a_centre_crop_keeps_the_aspect_ratio():
    picture = photo(60, 90)
    config = ModelConfig(image_size=28, crop_fraction=0.875, interpolation="bicubic")
    expected = picture.resize((48, 32), Image.Resampling.BICUBIC).crop((10, 2, 38, 30))
    close(resize(np.array(picture), config), np.array(expected), 0)


FORMS = files.forms()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_pixels_whatever_its_name(form, tmp_path):
    content, expected, tolerance = FORMS[form]
    (tmp_path / "misnamed.gif").write_bytes(content)
    found = read_image(tmp_path / "misnamed.gif")
    assert found.dtype == "uint8"
    close(found.astype(int), expected, tolerance)
    close(read_image(content), found, 0)


def test_a_pillow_image_is_read_as_its_file_and_is_not_changed():
    for form in ("jpeg orientation 7", "jpeg profile", "tiff turned", "avif turned", "gif"):
        content, expected, tolerance = FORMS[form]
        image = Image.open(io.BytesIO(content))
        for _ in range(2):
            close(read_image(image).astype(int), expected, tolerance)


BANDS = np.random.default_rng(0).integers(0, 2**16, (12, 10, 5), "uint16")
PLANES = np.moveaxis(BANDS, -1, 0)
GREY_BANDS = {"photometric": "minisblack", "metadata": None}


@pytest.mark.parametrize(
    "content",
    [
        files.tiff(BANDS, planarconfig="contig", **GREY_BANDS),
        files.tiff(PLANES, planarconfig="separate", compression="zlib", **GREY_BANDS),
        files.tiff(BANDS),
        files.tiff(PLANES),
        files.tiff(PLANES, imagej=True, metadata={"axes": "CYX"}),
        files.tiff(
            np.rot90(BANDS), planarconfig="contig", extratags=[(274, 3, 1, 6)], **GREY_BANDS
        ),
        files.tiff(BANDS / 257, planarconfig="contig", **GREY_BANDS),
        files.npy(np.asfortranarray(BANDS / 257)),
    ],
    ids=["pixels", "planes", "array", "pages", "imagej", "turned", "float", "npy"],
)
def test_bands_keep_their_order_and_their_precision(content):
    close(as_pixels(content), BANDS / 257, 1e-4)
    with pytest.raises(ValueError, match="has 5"):
        read_image(content)


def test_a_fourth_channel_is_kept_for_a_model_that_takes_it():
    rgba = np.dstack([files.PICTURE, files.ALPHA])
    for form in ("png alpha", "tiff alpha", "tiff lzw alpha", "tiff infrared"):
        close(as_pixels(FORMS[form][0], 4), rgba, 0)


def test_an_array_file_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match="holds object"):
        read_image(files.npy(np.array([[Marker()]])))
    assert not (tmp_path / "ran").exists()


def test_bad_content_is_explained(monkeypatch):
    whole = files.jpeg()
    for content, message in {
        b"": "it is empty",
        b"%!PS-Adobe-3.0 EPSF-3.0": "not an image in a known format",
        whole[:30]: "Truncated|header",
        whole[:1000] + whole[1400:]: "its data is damaged",
        FORMS["png"][0][:-20] + b"damaged!" + FORMS["png"][0][-12:]: "checksum",
        FORMS["tiff lzw"][0][:200]: "cut short",
        files.npy(np.full((2, 2), np.nan)): "NaN",
    }.items():
        with pytest.raises(ValueError, match=message):
            read_image(content)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImportError, match="`heic` extra"):
        read_image(FORMS["heic turned"][0])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("form", ["jpeg", "gif", "tiff float", "heic turned", "npy"])
def test_the_pixel_limit_is_ours_and_pillows_is_put_back(form, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setenv("KERAS_VIT_MAX_PIXELS", str(32 * 48))
    assert read_image(FORMS[form][0]).shape == (32, 48, 3)
    for limit, message in {"1535": "1,535 pixels", "1e2": "100 pixels", "x": "positive"}.items():
        monkeypatch.setenv("KERAS_VIT_MAX_PIXELS", limit)
        with pytest.raises(ValueError, match=message) as caught:
            read_image(FORMS[form][0])
        assert "KERAS_VIT_MAX_PIXELS" in str(caught.value) and Image.MAX_IMAGE_PIXELS == 10


def test_spare_bytes_after_a_whole_picture_get_only_a_warning(tmp_path):
    sound = files.jpeg()
    padded = sound[:-2] + bytes(range(1, 246)) + sound[-2:]
    with pytest.warns(UserWarning, match="spare bytes"):
        assert np.array_equal(data.read_image(padded), data.read_image(sound))
    with pytest.warns(UserWarning, match="1 JPEG has spare bytes.*1.jpg"):
        assert len(data.load(files.put(tmp_path, "1.jpg", content=padded)).train) == 1


def test_wide_numbers_give_the_same_picture_by_each_way_in():
    grey = files.GREY[..., 0]
    deep = files.encoded(grey.astype("uint16") * 257, "PNG")
    opened = Image.open(io.BytesIO(deep))
    made = [Image.fromarray(grey.astype(kind)) for kind in ("int32", "float32")]
    for way in (deep, opened, np.array(opened), *made):
        assert np.array_equal(data.read_image(way), files.GREY)
