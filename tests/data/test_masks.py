"""Masks as people save them, and as the pipeline moves them."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from keras_vit import data
from tests.helpers import tiny
from tests.scenes import NAMES, PAINTS, save, scene_folder, scenes

pytestmark = pytest.mark.any_backend

PALETTE = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], "uint8")


def load(source, **options):
    return data.load(source, task="segmentation", validation_fraction=0, **options)


def read(dataset, split="train"):
    return np.stack([mask.read() for mask in getattr(dataset, split).targets.store.files])


def model(size=(16, 24), names=NAMES):
    config = tiny(num_layers=1).config
    return config.replace(task="segmentation", image_size=size, class_names=names, num_classes=None)


def with_palette(mask, colours=PALETTE):
    picture = Image.fromarray(mask)
    picture.putpalette(colours.tobytes())
    return picture


@pytest.mark.parametrize(
    "stored",
    [
        lambda mask: mask,
        with_palette,
        lambda mask: mask.astype("uint16"),
        lambda mask: np.dstack([mask] * 3),
        lambda mask: np.dstack([mask] * 3 + [mask * 0 + 255]),
    ],
)
def test_class_indices_in_any_mode(tmp_path, stored):
    masks = scene_folder(tmp_path, stored=stored)
    dataset = load(tmp_path)
    assert (dataset.class_names, dataset.task) == (NAMES, "segmentation")
    assert np.array_equal(read(dataset), masks)
    assert f"{(masks == 1).mean():.1%}" in str(dataset)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "blue 0 0 0\ngreen 128 0 0\nred 0 128 0"),
        (
            "class_dict.csv",
            "My classes\n\nname;r;g;b\nblue;0;0;0\ngreen;128;0;0\n;;;\nred;0;128;0\n",
        ),
        ("labelmap.txt", "# label:color_rgb:parts\nblue:0,0,0::\ngreen:128,0,0::\nred:0,128,0::"),
        ("classes.csv", ",name,r,g,b,id\n0,red,0,128,0,2\n1,green,128,0,0,1\n2,blue,0,0,0,0"),
        ("colors.txt", "blue 0,0,0\ngreen (128, 0, 0)\nred 0,128,0"),
        ("label_colors.txt", "0 0 0\tblue\r\n128 0 0\tgreen\r\n0 128 0\tred"),
        ("Classes.CSV", 'id,name,colour\n2,red,#008000\n0,blue,#000000\n1,"green",#800000'),
    ],
)
def test_colours_with_a_table(tmp_path, name, text):
    masks = scene_folder(tmp_path, stored=lambda mask: PALETTE[mask], names=None)
    # An optimiser has given this one a palette of its own.
    save(tmp_path / "masks/01.png", with_palette(2 - masks[1], PALETTE[::-1]))
    (tmp_path / name).write_text(text, "utf-8-sig")
    dataset = load(tmp_path)
    assert dataset.class_names == NAMES and np.array_equal(read(dataset), masks)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("name\nblue\n\ngreen\nred\n", NAMES),
        ("blue, green, red", NAMES),
        ("Our classes\n2 red\n0 blue\n1 green", NAMES),
        ("id,name,about\n0,none,x\n1,grade 1,y\n2,grade 2,z", ["none", "grade 1", "grade 2"]),
        ("0: none\n1: grade 1\n2: grade 2", ["none", "grade 1", "grade 2"]),
        ("none 0 0 0\ngrade 1 1 1 1\ngrade 2 2 2 2", ["none", "grade 1", "grade 2"]),
        ("none\nlung\nCOVID 19", ["none", "lung", "COVID 19"]),
        ("Pixel Value, Class\n0, blue\n1, green\n2, red", NAMES),
        ("__ignore__\nblue\ngreen\nred", NAMES),
        ("lane 2\nlane 1\nlane 0", ["lane 2", "lane 1", "lane 0"]),
        ("road\n2 wheels\nsign (big)", ["road", "2 wheels", "sign (big)"]),
    ],
)
def test_lists_of_names(tmp_path, text, names):
    masks = scene_folder(tmp_path, names=[text])
    dataset = load(tmp_path)
    assert dataset.class_names == names and np.array_equal(read(dataset), masks)


def test_values_and_void_by_argument(tmp_path):
    masks = scene_folder(tmp_path, stored=lambda mask: np.uint8([0, 128, 255])[mask], names=None)
    with pytest.raises(ValueError, match=r"not class indices from 0: 0, 128.*00\.png has 128"):
        load(tmp_path)
    assert np.array_equal(read(load(tmp_path, class_names={"a": 0, "b": 128, "c": 255})), masks)
    scene_folder(tmp_path, stored=lambda mask: PALETTE[mask], names=None)
    with pytest.raises(ValueError, match=r"00\.png are in colours, and no table"):
        load(tmp_path)
    dataset = load(tmp_path, class_names={"Void": (0, 0, 0), "a": "#800000", "b": (0, 128, 0)})
    assert np.array_equal(read(dataset), np.uint8([255, 0, 1])[masks])


@pytest.mark.parametrize(
    ("stored", "suffix"),
    [
        (lambda mask: mask * 255, ".png"),
        (lambda mask: mask.astype(bool), ".png"),
        (lambda mask: PALETTE[mask], ".png"),
        (lambda mask: np.dstack([mask * 0] * 3 + [mask * 255]), ".png"),
        (lambda mask: with_palette(mask, np.uint8([[255] * 3, [0] * 3])), ".png"),
        (lambda mask: mask * 255, ".jpg"),
        (lambda mask: mask * 255, ".tif"),
    ],
)
def test_two_classes(tmp_path, stored, suffix):
    images, masks = scenes(3, cell=6, classes=2)
    for index in range(3):
        save(tmp_path / f"images/{index}.png", images[index])
        save(tmp_path / f"masks/{index}{suffix}", stored(masks[index]))
    dataset = load(tmp_path)
    assert dataset.class_names == ["background", "foreground"]
    assert np.array_equal(read(dataset), masks)
    assert load(tmp_path, class_names=["road"]).class_names == ["background", "road"]


def test_255_is_no_class_beside_others(tmp_path):
    masks = scene_folder(
        tmp_path, stored=lambda mask: np.uint8([0, 1, 255])[mask], names=["a", "b"]
    )
    assert np.array_equal(read(load(tmp_path)), np.uint8([0, 1, 255])[masks])
    scene_folder(tmp_path, classes=2, names=["a", "b"])
    save(tmp_path / "masks/02.png", np.uint8(masks[2] > 0) * 255)
    with pytest.raises(ValueError, match=r"00\.png marks its class with 1, but .*02\.png has 255"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/Images/{n}.JPG", "{split}/Masks/{n}.png"),
        ("images/{split}/{n}.jpg", "annotations/{split}/{n}.png"),
        ("{split}/{n}.jpg", "{split}_labels/{n}_L.png"),
        ("{split}_images/img_{n}.jpg", "{split}_masks/mask_{n}.png"),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png"),
        ("{split}/images/day {n}/a.jpg", "{split}/masks/day {n}/a.jpg.png"),
    ],
)
def test_layouts(tmp_path, image, mask):
    images, masks = scenes(6)
    for n in range(6):
        fields = {"split": "train" if n < 4 else "val", "n": n % 4}
        save(tmp_path / image.format(**fields), images[n], format="JPEG")
        save(tmp_path / mask.format(**fields), masks[n])
    dataset = load(tmp_path)
    assert dataset.class_names == ["0", "1", "2"]
    assert np.array_equal(read(dataset), masks[:4])
    assert np.array_equal(read(dataset, "validation"), masks[4:])


def test_a_table_a_frame_and_lists_of_files(tmp_path):
    masks = scene_folder(tmp_path)
    rows = [(f"{n:02}.png", f"{n:02}.png", n // 2) for n in range(4)]
    frame = pd.DataFrame(rows, columns=["Image", "Mask path", "drive"])
    frame.to_csv(tmp_path / "rows.csv", sep=";", index=False)
    for dataset in (load(tmp_path / "rows.csv"), load(frame, images=tmp_path)):
        assert dataset.class_names == NAMES and np.array_equal(read(dataset), masks)
    folds = load(tmp_path / "rows.csv", group_column="drive").folds(2)
    assert sorted(read(fold, "validation").tolist() for fold in folds) == sorted(
        [masks[:2].tolist(), masks[2:].tolist()]
    )
    files = tuple(sorted((tmp_path / kind).iterdir()) for kind in ("images", "masks"))
    assert np.array_equal(next(iter(data.prepare(files, model())))[1], masks)
    (tmp_path / "masks/03.png").unlink()
    frame["Mask path"] = "masks/" + frame["Mask path"]
    with pytest.raises(ValueError, match=r"masks/03\.png: No such file"):
        load(frame, images=tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, mask: path.unlink(), r"images/02\.png: it has no mask"),
        (lambda path, mask: save(path, mask[:8]), r"02\.png: its size is 24x8, but .* 24x16"),
        (lambda path, mask: path.write_bytes(path.read_bytes()[:50]), r"masks/02\.png: "),
        (lambda path, mask: save(path, mask, format="JPEG"), r"02\.png: it is a JPEG"),
    ],
)
def test_a_fault_names_its_file(tmp_path, spoil, message):
    masks = scene_folder(tmp_path)
    spoil(tmp_path / "masks/02.png", masks[2])
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    with pytest.warns(UserWarning, match=message):
        dataset = load(tmp_path, skip_corrupt=True)
    assert np.array_equal(read(dataset), masks[[0, 1, 3]]) and len(dataset.skipped) == 1


def test_a_palette_is_not_read_against_the_table(tmp_path):
    table = ["blue 0 0 0", "green 128 0 0", "red 0 129 0"]
    scene_folder(tmp_path, stored=lambda mask: with_palette(2 - mask, PALETTE[::-1]), names=table)
    with pytest.raises(ValueError, match=r"00\.png has \(0, 128, 0\)"):
        load(tmp_path)


def test_another_splits_mask_does_not_stand_in(tmp_path):
    for split in ("train", "val"):
        scene_folder(tmp_path / split, 1)
    (tmp_path / "val/masks/00.png").unlink()
    rows = {
        "image": ["train/images/00.png", "val/images/00.png"],
        "mask": "00.png",
        "split": ["train", "val"],
    }
    with pytest.raises(ValueError, match="1 mask cannot be used"):
        load(pd.DataFrame(rows), images=tmp_path)


def test_an_unknown_value_names_its_file(tmp_path):
    masks = scene_folder(tmp_path)
    save(tmp_path / "masks/02.png", masks[2] * 7)
    with pytest.raises(ValueError, match=r"masks/02\.png has 7, 14"):
        load(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_turns_with_its_photo(tmp_path, orientation):
    [image], [mask] = scenes(1, cell=8, seed=3)
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("stored", "tagged", "upright"):
        save(tmp_path / f"images/{name}.jpg", image, exif=exif, quality=100, subsampling=0)
    save(tmp_path / "masks/stored.png", mask)
    upright = np.array(
        ImageOps.exif_transpose(Image.open(save(tmp_path / "masks/tagged.png", mask, exif=exif)))
    )
    save(tmp_path / "masks/upright.png", upright if orientation > 4 else mask)
    encoded = tf.data.Dataset.from_tensors(((tmp_path / "images/stored.jpg").read_bytes(), mask))
    for split in (load(tmp_path, class_names=NAMES).train, encoded):
        images, masks = next(iter(data.prepare(split, model(upright.shape))))
        assert (masks.numpy() == upright).all()
        assert np.abs(images.numpy() - PAINTS[upright].astype(int)).max() < 12


STEPS = [
    data.Flip(),
    data.PadCrop(0.25),
    data.RandomCrop(0.2),
    data.FixedCrop(0.6),
    data.RandomErasing(1),
    data.CutMix(),
]


@pytest.mark.parametrize("augment", [*([step] for step in STEPS), [*STEPS[:3], *STEPS[4:]], None])
def test_every_step_moves_the_mask_with_its_image(augment):
    images, masks = scenes(24, (60, 90), cell=15)
    config = model((32, 48)).replace(interpolation="nearest")
    plain = next(iter(data.prepare((images, masks), config)))[1].numpy()
    batches = data.prepare((images, masks), config, 8, training=True, augment=augment, seed=1)
    moved = 0
    for found, labels in batches.as_numpy_iterator():
        known = labels != 255
        assert known.mean() > 0.3 and np.array_equal(found[known], PAINTS[labels[known]])
        moved += sum(not (plain == mask).all(axis=(1, 2)).any() for mask in labels)
    assert moved > 5


def test_rand_augment_moves_the_mask_and_keeps_its_values():
    """Its changes of colour leave each class one colour of its own within an image."""
    images, masks = scenes(96, (32, 32), cell=16, classes=2)
    step = data.RandAugment(1, 7)
    batches = data.prepare(
        (images, masks), model((32, 32)), 96, training=True, augment=step, seed=0
    )
    found, labels = next(batches.as_numpy_iterator())
    assert (
        set(np.unique(labels)) == {0, 1, 255} and 20 < (labels == 255).any(axis=(1, 2)).sum() < 60
    )
    for image, mask in zip(found, labels, strict=True):
        if (mask == 255).any():
            assert np.array_equal(image[mask != 255], PAINTS[mask[mask != 255]])
        else:
            assert (mask == mask[::16, ::16].repeat(16, 0).repeat(16, 1)).all()


def test_a_step_that_cannot_move_a_mask_is_refused():
    pairs = scenes(2)
    for step in ("mixup", keras.layers.RandomRotation(0.1), keras.layers.RandomFlip()):
        with pytest.raises(ValueError, match="cannot move a mask with its image"):
            data.prepare(pairs, model(), training=True, augment=[step])
    layer = keras.layers.RandomBrightness(0.1)
    batches = data.prepare(pairs, model(), training=True, augment=[layer])
    assert sorted(next(iter(batches))[1].numpy().tolist()) == sorted(pairs[1].tolist())


def test_any_keras_model_gets_its_masks_moved_and_a_classifier_refuses_them():
    images, masks = scenes(16)
    unet = keras.Sequential([keras.Input((16, 24, 3)), keras.layers.Conv2D(1, 1)])
    depths = masks[..., None] / 2
    batches = data.prepare((images, depths), unet, training=True, augment=["flip"], seed=0)
    found, labels = next(batches.as_numpy_iterator())
    assert np.array_equal(found, PAINTS[(2 * labels[..., 0]).astype(int)])
    with pytest.raises(ValueError, match="PadCrop cannot move a mask"):
        data.prepare((images, depths), unet, training=True, augment=["pad_crop"])
    with pytest.raises(ValueError, match='Build it with `task="segmentation"`'):
        data.prepare((images, masks), tiny(), training=True)


def test_arrays_and_streams_are_checked_and_read_as_files_are():
    images, masks = scenes(4, classes=2)
    for split in (
        (images, masks * 255),
        tf.data.Dataset.from_tensor_slices((images, masks[..., None] * 255)),
    ):
        assert np.array_equal(next(iter(data.prepare(split, model(names=["a", "b"]))))[1], masks)
    masks[2, 0, 0] = 9
    with pytest.raises(ValueError, match="mask at index 2 has the value 9"):
        data.prepare((images, masks), model())
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has the value\] \[9\]"):
        list(data.prepare(tf.data.Dataset.from_tensor_slices((images, masks)), model()))
    for labels in (masks[:, :8], PAINTS[masks % 3], np.arange(4)):
        with pytest.raises(ValueError, match="needs a mask of class indices"):
            data.prepare((images, labels), model())


def test_classes_are_matched_by_name_and_sides_are_not_mirrored(tmp_path):
    masks = scene_folder(tmp_path, 8)
    split = load(tmp_path).train
    assert np.array_equal(next(iter(data.prepare(split, model(names=NAMES[::-1]))))[1], 2 - masks)
    with pytest.raises(ValueError, match="classes that the model does not: 'red'"):
        data.prepare(split, model(names=["blue", "green", "pink"]))
    lungs = model(names=["background", "Left lung", "right_lung"])
    found = next(iter(data.prepare(scenes(8), lungs, training=True)))[1].numpy()
    assert sorted(found.tolist()) == sorted(masks.tolist())
