"""Boxes in each format, and on their way through the pipeline."""

import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_vit import data
from keras_vit.data import tiles
from tests.helpers import close, tiny
from tests.objects import (
    WRITERS,
    as_array,
    frame_of,
    objects,
    voc_text,
    write_coco,
    write_table,
    write_text,
    write_voc,
    write_yolo,
)
from tests.scenes import NAMES, PAINTS, save

pytestmark = pytest.mark.any_backend
IMAGES, LISTS = objects(8)
LISTS[3] = []


def load(source, **options):
    return data.load(source, task="detection", **{"validation_fraction": 0} | options)


def read(split):
    """Returns each image's boxes in pixels, by the index that `NAMES` gives their class."""
    store, labels = split.targets.store, [NAMES.index(name) for name in split.class_names]
    return [
        [(*(row[:4] * np.tile(size[::-1], 2)).round(3), labels[int(row[4])]) for row in rows]
        for rows, size in zip(store.lists, store.sizes, strict=True)
    ]


def detector(**settings):
    return tiny(**{"task": "detection", "class_names": NAMES, "image_size": (48, 64)} | settings)


def assert_on_their_objects(batches, tolerance=1.5):
    """Each box that counts is the outline of a patch of its class's colour."""
    count = 0
    for images, labels in batches.as_numpy_iterator():
        for image, rows in zip(images, labels, strict=True):
            for row in rows[(rows[:, 4] >= 0) & (rows[:, 5] == 0)]:
                ys, xs = np.nonzero(np.abs(image - PAINTS[int(row[4])].astype(int)).sum(-1) < 110)
                outline = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
                close(row[:4] * np.tile(image.shape[1::-1], 2), outline, tolerance)
                count += 1
    assert count


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_boxes_and_keeps_an_empty_image(name, tmp_path):
    found = load(WRITERS[name](tmp_path, IMAGES, LISTS))
    assert read(found.train) == LISTS and found.class_names == NAMES
    assert "Images without objects, which are kept: 1." in str(found)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(name, encoding, tmp_path):
    for path in WRITERS[name](tmp_path, IMAGES, LISTS).rglob("*.*"):
        if path.suffix != ".png":
            path.write_text("\n" + path.read_text() + "\n\n", encoding, newline="\r\n")
    assert read(load(tmp_path).train) == LISTS


@pytest.mark.parametrize("ids", [(0, 1, 2), (90, 3, 17)])
def test_cocos_ids_do_not_matter_and_classes_meet_a_model_by_name(ids, tmp_path):
    split = load(write_coco(tmp_path, IMAGES, LISTS, ids) / "annotations.json").train
    assert read(split) == LISTS
    _, labels = next(iter(data.prepare(split, detector(class_names=["x", *NAMES]))))
    expected = as_array(IMAGES, LISTS)
    close(labels.numpy()[..., 4], np.where(expected[..., 4] < 0, -1, expected[..., 4] + 1))


@pytest.mark.parametrize("name", ["null", '""', '" "'])
def test_a_coco_category_without_a_name_is_refused(name, tmp_path):
    file = write_coco(tmp_path, IMAGES, LISTS) / "annotations.json"
    file.write_text(file.read_text().replace(f'"{NAMES[1]}"', name))
    with pytest.raises(ValueError, match="Category 2 in .* has no name"):
        load(file)


def test_vocs_lists_give_the_splits_and_parts_are_no_objects(tmp_path):
    write_voc(tmp_path, IMAGES, LISTS)
    lists = {"Main/train": "00\n01\n02", "Main/val": "04\n05", "Main/red_train": "00 -1\n07 1"}
    for name, text in (lists | {"Segmentation/train": "04", "Main/test": "06"}).items():
        write_text(tmp_path / f"ImageSets/{name}.txt", text)
    file = tmp_path / "Annotations/00.xml"
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    file.write_text(file.read_text().replace("<object>", f"<object>{part}", 1))
    found = load(tmp_path)
    assert list(map(read, found.splits.values())) == [LISTS[:3], LISTS[4:6], LISTS[6:7]]
    assert found.train.targets.store.rows[:, 5].tolist()[:2] == [1, 0]


@pytest.mark.parametrize("name", WRITERS)
def test_roboflows_split_folders(name, tmp_path):
    for folder, part in {"train": slice(5), "valid": slice(5, 8)}.items():
        WRITERS[name](tmp_path / folder, IMAGES[part], LISTS[part])
        (tmp_path / folder / "data.yaml").unlink(missing_ok=True)
    settings = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames:\n"
    if name == "yolo":
        write_text(tmp_path / "data.yaml", settings + "  2: red\n  0: blue\n  1: green\n")
    write_text(tmp_path / "README.roboflow.txt", "8 images")
    found = load(tmp_path / "data.yaml" if name == "yolo" else tmp_path)
    assert [read(found.train), read(found.validation)] == [LISTS[:5], LISTS[5:]]


def test_yolos_classes_and_outlines(tmp_path):
    write_yolo(tmp_path, IMAGES, LISTS, "names: [no, 007, on]")
    assert load(tmp_path).class_names == ["no", "007", "on"]
    (tmp_path / "data.yaml").unlink()
    assert load(tmp_path).class_names == ["0", "1", "2"]
    write_text(tmp_path / "labels/classes.txt", "\n".join(NAMES))
    write_text(tmp_path / "labels/00.txt", "2 0.25 0.5 0.75 0.25 0.5 1\n1\t0,5 0,5 0,5 0,5")
    assert read(load(tmp_path).train)[0] == [(16, 12, 48, 48, 2), (16, 12, 48, 36, 1)]
    write_text(tmp_path / "labels/00.txt", "3 0.5 0.5 0.1 0.1")
    with pytest.raises(ValueError, match="00.txt cannot be read: line 1 has the class 3, but"):
        load(tmp_path)
    assert read(load(tmp_path, skip_corrupt=True).train) == LISTS[1:]


@pytest.mark.filterwarnings("ignore:.*cannot be read")
@pytest.mark.parametrize("name", WRITERS)
def test_a_missing_image_is_an_error_unless_it_is_skipped(name, tmp_path):
    next(WRITERS[name](tmp_path, IMAGES, LISTS).rglob("07.png")).unlink()
    with pytest.raises(ValueError, match="07.*missing"):
        load(tmp_path)
    assert read(load(tmp_path, skip_corrupt=True).train) == LISTS[:7]


class TestTables:
    @pytest.fixture
    def frame(self, tmp_path):
        frame = frame_of(tmp_path, IMAGES, LISTS).drop(columns=["width", "height"])
        frame["w"], frame["h"] = frame.xmax - frame.xmin, frame.ymax - frame.ymin
        frame["cx"], frame["cy"] = frame.xmin + frame.w / 2, frame.ymin + frame.h / 2
        return frame

    @pytest.mark.parametrize(
        "columns",
        [
            {"ymax": "YMax", "xmax": "XMax", "ymin": "YMin", "xmin": "XMin"},
            {"xmin": "x0", "ymin": "y0", "xmax": "x1", "ymax": "y1"},
            {"xmin": "x1", "ymin": "y1", "xmax": "x2", "ymax": "y2"},
            {"xmin": "bbox_x", "ymin": "bbox_y", "w": "bbox_width", "h": "bbox_height"},
            {"xmin": "Left", "ymin": "Top", "w": "Width", "h": "Height"},
            {"cx": "x center", "cy": "y center", "w": "w", "h": "h"},
            {"cx": "x", "cy": "y", "w": "width", "h": "height"},
        ],
    )
    @pytest.mark.parametrize("in_fractions", [False, True])
    def test_headings_or_the_fit_give_the_convention(self, frame, columns, in_fractions, tmp_path):
        if in_fractions:
            frame[["xmin", "xmax", "w", "cx"]] /= 64
            frame[["ymin", "ymax", "h", "cy"]] /= 48
        frame = frame[["filename", "class", *columns]].rename(columns=columns)
        assert read(load(frame, images=tmp_path).train) == LISTS
        text = frame.to_csv(index=False, sep=";", decimal=",")
        (tmp_path / "boxes.csv").write_text(f"My boxes\n\n{text};;;\n")
        assert read(load(tmp_path).train) == read(load(tmp_path / "boxes.csv").train) == LISTS

    def test_a_convention_that_cannot_be_told_is_refused(self, frame, tmp_path):
        frame = frame[["filename"]].drop_duplicates().assign(bbox="[10, 10, 20, 20]")
        with pytest.raises(ValueError, match="does not tell .* 'bbox' mean. Call it xyxy"):
            load(frame, images=tmp_path)
        found = load(frame.rename(columns={"bbox": "xywh"}), images=tmp_path)
        close(found.train.targets.store.rows[0], [10 / 64, 10 / 48, 30 / 64, 30 / 48, 0, 0])
        assert found.class_names == ["object"]

    def test_splits_and_groups(self, frame, tmp_path):
        number = frame.filename.str[:2].astype(int)
        frame["split"], frame["patient"] = np.where(number < 6, "train", "test"), number // 2
        found = load(frame, images=tmp_path)
        assert read(found.test) == LISTS[6:]
        pairs = sorted(read(fold.validation) for fold in found.folds(3))
        assert pairs == sorted([LISTS[:2], LISTS[2:4], LISTS[4:6]])

    def test_half_a_box_is_refused(self, frame, tmp_path):
        frame.loc[0, "xmax"] = np.nan
        with pytest.raises(ValueError, match="(?s)lack a coordinate or a class.*row 0"):
            load(frame, images=tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_slight_excess_is_clipped_and_empty_boxes_are_counted(name, tmp_path):
    lists = [[(-1, 5, 65.5, 49, 0), (7, 7, 7, 9, 1)], *LISTS[1:]]
    found = load(WRITERS[name](tmp_path, IMAGES, lists))
    assert read(found.train)[0] == [(0, 5, 64, 48, 0)]
    assert "dropped: 1." in str(found) and "clipped to their images: 1." in str(found)


@pytest.mark.parametrize("name", WRITERS)
def test_corners_in_place_of_widths_are_refused(name, tmp_path):
    wrong = [[(x1, y1, x1 + x2, y1 + y2, c) for x1, y1, x2, y2, c in rows] for rows in LISTS]
    with pytest.raises(ValueError, match="lies outside .* mixed up with widths"):
        load(WRITERS[name](tmp_path, IMAGES, wrong), skip_corrupt=True)


def test_images_that_were_resized_after_labelling(tmp_path):
    write_voc(tmp_path, IMAGES, LISTS)
    save(tmp_path / "JPEGImages/00.png", IMAGES[0].repeat(2, 0).repeat(2, 1))
    assert read(load(tmp_path).train)[0] == [(*np.multiply(x[:4], 2), x[4]) for x in LISTS[0]]
    save(tmp_path / "JPEGImages/00.png", IMAGES[0].repeat(2, 0))
    with pytest.raises(ValueError, match="its size is 64x96, and not 64x48"):
        load(tmp_path)


@pytest.mark.parametrize("as_stored", [False, True])
def test_exif_orientations(as_stored, tmp_path):
    for index, (image, rows) in enumerate(zip(*objects(8, seed=1), strict=True)):
        exif = Image.Exif()
        exif[0x0112] = index + 1
        path = save(tmp_path / f"{index}.png", image, exif=exif)
        if not as_stored:
            image, rows = np.array(ImageOps.exif_transpose(Image.open(path))), [*rows]
            for number, row in enumerate(rows):
                ys, xs = np.nonzero((image == PAINTS[row[4]]).all(-1))
                rows[number] = (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1, row[4])
        write_text(tmp_path / f"{index}.xml", voc_text(rows, image.shape))
    assert_on_their_objects(data.prepare(load(tmp_path).train, detector()))


def test_two_formats_need_a_choice(tmp_path):
    write_table(tmp_path, IMAGES, LISTS)
    for index, rows in enumerate(LISTS):
        write_text(tmp_path / f"{index:02}.xml", voc_text(rows[:1], (48, 64)))
    with pytest.raises(ValueError, match="several formats: 'voc', 'table'. Choose one with `lay"):
        load(tmp_path)
    assert read(load(tmp_path, layout="table").train) == LISTS
    assert read(load(tmp_path, layout="voc").train) == [rows[:1] for rows in LISTS]


def test_mistakes_name_their_cause(tmp_path):
    write_coco(tmp_path, IMAGES, LISTS)
    file = tmp_path / "annotations.json"
    with pytest.raises(ValueError, match='Pass `task="detection"` or `task="segmentation"`'):
        data.load(file)
    content = json.loads(file.read_text())
    content["categories"][0]["name"] = "Red"
    file.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="differ at most in case: 'Red', 'red'"):
        load(file)
    del content["annotations"][0]["bbox"]
    file.write_text(json.dumps(content))
    with pytest.raises(ValueError, match='00.png .* has no "bbox"'):
        load(file)
    shutil.move(file, tmp_path / "annotations.bak")
    with pytest.raises(ValueError, match="has no boxes. They may be in COCO's"):
        load(tmp_path)


def test_no_box_is_lost_to_padding(tmp_path):
    many = [(x, y, x + 2, y + 2, 0) for x in range(60) for y in range(40)]
    split = load(write_coco(tmp_path, IMAGES[:2], [many, LISTS[1]])).train
    _, labels = next(iter(data.prepare(split, detector())))
    assert (labels.numpy()[..., 4] >= 0).sum(axis=1).tolist() == [2400, len(LISTS[1])]


@pytest.mark.parametrize(
    "augment",
    [None, [data.Flip(vertical=True), data.RandomCrop(0.5)], [data.PadCrop(), "fixed_crop"]],
)
def test_augmentation_moves_boxes_with_their_image(augment):
    images, lists = objects(16, (60, 70), seed=2)
    examples = (np.stack(images), as_array(images, lists))
    batches = data.prepare(examples, detector(), training=True, augment=augment, seed=0)
    assert_on_their_objects(batches)


@pytest.mark.parametrize("step", ["mixup", "rand_augment", keras.layers.RandomRotation(0.1)])
def test_a_step_that_boxes_cannot_follow_is_refused(step):
    examples = (np.stack(IMAGES), as_array(IMAGES, LISTS))
    with pytest.raises(ValueError, match="cannot move boxes"):
        data.prepare(examples, detector(), training=True, augment=[step])


def test_small_objects_in_large_images_are_trained_on_in_tiles(tmp_path):
    images, lists = objects(3, (300, 400), (6, 9), most=3)
    split, model = load(write_voc(tmp_path, images, lists)).train, detector()
    assert (
        tiles.tile_size(load(write_voc(tmp_path / "a", IMAGES, LISTS)).train, model.config) is None
    )
    assert 56 <= tiles.tile_size(split, model.config)[0] < 72
    batches = data.prepare(split, model, 1, training=True)
    assert_on_their_objects(batches)
    counts = [np.sum((x[..., 4] >= 0) & (x[..., 5] == 0)) for _, x in batches.as_numpy_iterator()]
    assert sum(counts) >= sum(map(len, lists)) and len(counts) <= 2 * np.count_nonzero(counts) + 3
