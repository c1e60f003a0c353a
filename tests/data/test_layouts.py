"""One data set, written in every layout and encoding, and what each layout leaves over."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from keras_vit import data
from tests import layouts
from tests.files import described, put
from tests.layouts import ENCODINGS, OF_FILES, OF_THEIR_OWN, TWO_CLASSES, random_examples
from tests.scenes import save

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]

NAMES = ["background", "object", "label", "pond", "stone wall"]


def load(source, **options):
    return data.load(source, **{"task": "segmentation", "validation_fraction": 0} | options)


def contents(dataset):
    found = {}
    for name, split in dataset.splits.items():
        for path, mask in zip(split.paths, split.targets.store.files, strict=True):
            found[re.search(r"\d{4}", Path(path).name)[0]] = (name, mask.read().tolist())
    return found


def check(root, examples, names, **options):
    dataset = load(root, **options)
    assert dataset.class_names == names
    assert contents(dataset) == {x.name: (x.split, x.mask.tolist()) for x in examples}
    return dataset


def drawn(*key, classes=None):
    rng = np.random.default_rng(list(repr(key).encode()))
    names = NAMES[: classes or rng.integers(2, 6)]
    return random_examples(rng, len(names)), names


@pytest.mark.parametrize("layout", OF_FILES)
def test_every_layout_in_every_encoding(layout, tmp_path):
    for name, encoding in (ENCODINGS | TWO_CLASSES).items():
        examples, names = drawn(layout, name, classes=2 if name in TWO_CLASSES else None)
        root = tmp_path / name
        check(root, examples, names, **OF_FILES[layout](root, examples, names, encoding))


@pytest.mark.parametrize("layout", OF_THEIR_OWN)
def test_layouts_with_encodings_of_their_own(layout, tmp_path):
    for classes in range(2, 6):
        examples, names = drawn(layout, classes, classes=classes)
        root = tmp_path / str(classes)
        check(root, examples, names, **OF_THEIR_OWN[layout](root, examples, names))


@pytest.mark.parametrize(
    "path",
    [
        "{split}/{label}/{name}.jpg",
        "{label}/{split}/{name}.jpg",
        "{split}2017/{label}/{name}.jpg",
        "pets/{split}/images/{label}/{name}.jpg",
        "images/{label}/{name}.jpg",
    ],
)
@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.png", "{}_outline_1.png"])
def test_every_layout_of_classes_has_its_masks_left_out(path, mask, tmp_path):
    examples, _ = drawn(path, mask)
    expected = {}
    for name, split, photo, pixels in examples:
        for label in ("cat", "dog"):
            own = path.format(split=split, label=label, name=name)
            expected[own] = (split, label)
            save(tmp_path / own, photo)
            save(tmp_path / mask.format(own[:-4]), pixels * 60)
            if "split" not in path:
                with (tmp_path / f"{split}.txt").open("a") as file:
                    file.write(f"{label}/{name}\n")
    dataset = data.load(put(tmp_path, "shown in the readme.png"))
    assert described(dataset, tmp_path) == expected
    assert "reads (14, such as" in str(dataset) and "shown in the readme.png" in str(dataset)


def test_cityscapes_has_its_19_classes_and_no_test_masks(tmp_path):
    for split, ids in (("train", np.arange(34)), ("val", np.arange(34)), ("test", [1, 3] * 17)):
        mask = np.tile(np.uint8(ids), (4, 1))
        save(tmp_path / f"a/leftImg8bit/{split}/ulm/{split}_leftImg8bit.png", mask * 7)
        save(tmp_path / f"b/gtFine/{split}/ulm/{split}_gtFine_labelIds.png", mask)
    dataset = load(tmp_path)
    row = dataset.validation.targets.store.files[0].read()[0]
    named = {i: dataset.class_names[label] for i, label in enumerate(row) if label != 255}
    assert len(named) == dataset.num_classes == 19 and dataset.test is None
    assert (named[7], named[23], named[26], named[33]) == ("road", "sky", "car", "bicycle")
    assert row[[7, 11, 17, 24, 31]].tolist() == [0, 2, 5, 11, 16]


def test_voc_has_photos_without_masks_and_a_list_of_both_splits(tmp_path):
    root, (examples, _) = tmp_path / "VOCdevkit/VOC2012", drawn("voc", classes=3)
    OF_FILES["LabelMe"](root, examples, NAMES, ENCODINGS["palette"])
    (root / "class_names.txt").unlink()
    put(root, "JPEGImages/only boxes.jpg")
    both = "\n".join(x.name for x in examples if x.split != "test")
    (root / "ImageSets/Segmentation/trainval.txt").write_text(both)
    dataset = load(tmp_path)
    assert contents(dataset) == {x.name: (x.split, x.mask.tolist()) for x in examples}
    assert dataset.class_names[:2] == ["background", "aeroplane"] and dataset.num_classes == 21
    (root / "ImageSets/Segmentation/train.txt").write_text(both)
    with pytest.raises(ValueError, match="both in .*val.txt and in .*train.txt"):
        load(tmp_path)


def test_two_peoples_masks_need_a_choice(tmp_path):
    examples, names = drawn("two", classes=2)
    for name, split, photo, mask in examples:
        save(tmp_path / f"{split}/images/{name}_{split}.tif", photo)
        save(tmp_path / f"{split}/1st_manual/{name}_manual1.gif", mask * 255)
        save(tmp_path / f"{split}/mask/{name}_{split}_mask.gif", np.ones_like(mask) * 255)
    with pytest.raises(ValueError, match="look like masks.*`masks=`"):
        load(tmp_path)
    for chosen in ("1st_manual", "*_manual1.gif"):
        check(tmp_path, examples, names, masks=chosen, class_names=names)
    for name, split, _, mask in examples:
        save(tmp_path / f"{split}/mask/{name}_{split}_mask.gif", mask * 255)
        save(tmp_path / f"{split}/gt_second/{name}.png", mask * 255)
        (tmp_path / f"{split}/1st_manual/{name}_manual1.gif").unlink()
    with pytest.raises(ValueError, match="several kinds.*`masks=`"):
        load(tmp_path)


def test_masks_may_lie_outside_the_folder(tmp_path):
    examples, names = drawn("outside")
    layouts.in_files("in/{split}/{name}.jpg", "out/{split}/{name}.png", "in/classes.txt")(
        tmp_path, examples, names, ENCODINGS["indices"]
    )
    check(tmp_path / "in", examples, names, masks=tmp_path / "out")


def test_an_error_counts_the_faults_and_shows_a_few(tmp_path):
    put(tmp_path, "masks/0.png", *(f"images/{number}.png" for number in range(300)))
    with pytest.raises(ValueError, match="^299 of the images") as caught:
        load(tmp_path)
    assert len(str(caught.value).splitlines()) <= 10


def coco_set(root, change=lambda content: None):
    examples, names = drawn("coco", classes=3)
    OF_THEIR_OWN["COCO polygons"](root, examples, names)
    path = root / "annotations/instances_train2017.json"
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
    return examples, names, path


def test_one_file_of_cocos_is_all_the_data(tmp_path):
    examples, names, path = coco_set(tmp_path)
    own = [x._replace(split="train") for x in examples if x.split == "validation"]
    path = path.with_name("instances_val2017.json")
    check(path, own, names)
    check(path, own, names, images=tmp_path / "val2017")
    for name, _, _, mask in examples:
        save(tmp_path / f"masks/{name}.png", mask)
    with pytest.raises(ValueError, match='layout="coco"'):
        load(tmp_path)
    check(tmp_path, examples, names, layout="coco")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"segmentation": []}, "only a box"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "near its image"),
        ({"segmentation": [[0, 0, 4, 0, 5]]}, "pairs of coordinates"),
        ({"segmentation": {"size": [2, 2], "counts": [1, 3]}}, "do not fill"),
        ({"category_id": 99}, "category '99'"),
    ],
)
def test_a_faulty_annotation_is_named(change, message, tmp_path):
    coco_set(tmp_path, lambda content: content["annotations"][0].update(change))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_splits_file_that_is_cut_off_is_not_passed_over(tmp_path):
    _, _, path = coco_set(tmp_path)
    path.write_text(path.read_text()[:50])
    with pytest.raises(ValueError, match="cut off: 'annotations/instances_train2017.json'"):
        load(tmp_path)


def test_a_small_object_is_not_hidden_by_a_later_large_one(tmp_path):
    def cover(content):
        last = content["annotations"][1] | {"segmentation": [[0, 0, 40, 0, 40, 40, 0, 40]]}
        content["annotations"][1] = last

    examples, _, _ = coco_set(tmp_path, cover)
    _, mask = contents(load(tmp_path))[examples[0].name]
    assert mask == np.where(examples[0].mask == 1, 1, 2).tolist()


def test_run_lengths_may_be_blank_long_or_in_a_frame(tmp_path):
    mask = np.zeros((400, 300), "uint8")
    mask[::2, :200] = 1
    for name in ("0001", "0002", "0003"):
        save(tmp_path / f"{name}.png", mask * 200)
    runs = layouts.run_lengths(mask > 0)
    frame = pd.DataFrame({"img": ["0001", "0002", "0003"], "rle_mask": [runs, None, "-1"]})
    frame.to_csv(tmp_path / "masks.csv", index=False, sep=";")
    expected = [mask.tolist(), *[(0 * mask).tolist()] * 2]
    for dataset in (load(tmp_path), load(tmp_path / "masks.csv"), load(frame, images=tmp_path)):
        assert [found for _, found in contents(dataset).values()] == expected
    for cell, message in (("5 3 2 1", "overlap"), ("119999 5", "go past"), ("1 2 7", "not pairs")):
        with pytest.raises(ValueError, match=message):
            load(frame.assign(rle_mask=["1 5", "3 5", cell]), images=tmp_path)


@pytest.mark.parametrize("is_drawn_upright", [False, True])
@pytest.mark.parametrize("orientations", [(6, 3, 8, 3), (3, 3, 3, 3)])
def test_all_masks_turn_with_their_photos_or_none(orientations, is_drawn_upright, tmp_path):
    examples, names = drawn("exif", classes=3)
    examples = [x._replace(split="train") for x in examples if len(x.mask) != len(x.mask.T)][:4]
    for (name, _, photo, mask), orientation in zip(examples, orientations, strict=False):
        turns = {3: 2, 6: 1, 8: -1}[orientation]
        (exif := Image.Exif())[274] = orientation
        save(tmp_path / f"images/{name}.jpg", np.rot90(photo, turns), exif=exif, quality=95)
        save(tmp_path / f"masks/{name}.png", mask if is_drawn_upright else np.rot90(mask, turns))
    check(tmp_path, examples, names, class_names=names)


def write_pairs(root, stored, path="masks/{name}.png", classes=2):
    examples, names = drawn("pairs", classes=classes)
    examples = [x._replace(split="train") for x in examples]
    for name, _, photo, mask in examples:
        save(root / f"images/{name}.jpg", photo)
        save(root / path.format(name=name), stored(mask))
    return examples, names


def test_a_gif_that_puts_white_first_is_not_inverted(tmp_path):
    white_first = np.uint8([[255] * 3, [0] * 3])
    stored = lambda mask: layouts.with_palette(np.uint8(mask != 4), white_first)  # noqa: E731
    examples, names = write_pairs(tmp_path, stored, "masks/{name}.gif", classes=5)
    expected = [x._replace(mask=np.uint8(x.mask == 4)) for x in examples]
    check(tmp_path, expected, names[:2], class_names=names[:2])


def test_white_never_becomes_void_unasked(tmp_path):
    write_pairs(tmp_path, lambda mask: mask * 255)
    with pytest.raises(ValueError, match="black and white, but .* 3 classes"):
        load(tmp_path, class_names=NAMES[:3])


def test_tables_of_classes_must_agree_and_may_be_json(tmp_path):
    examples, names = write_pairs(tmp_path, lambda mask: mask, classes=3)
    (tmp_path / "id2label.json").write_text(json.dumps(dict(enumerate(names))))
    check(tmp_path, examples, names)
    (tmp_path / "masks/classes.txt").write_text("\n".join(names[::-1]))
    with pytest.raises(ValueError, match="tables of classes that differ"):
        load(tmp_path)


def test_a_folder_of_masks_for_each_class_with_one_for_a_photo(tmp_path):
    examples, _ = drawn("one each", classes=2)
    examples = [
        x._replace(split="train", mask=x.mask * (1 + i % 2)) for i, x in enumerate(examples)
    ]
    for name, _, photo, mask in examples:
        save(tmp_path / f"images/{name}.jpg", photo)
        save(tmp_path / f"masks/{['car', 'road'][mask.max() - 1]}/{name}.png", mask > 0)
    check(tmp_path, examples, ["background", "car", "road"])


def test_every_column_of_run_lengths_counts_and_so_do_split_lists(tmp_path):
    examples, _ = drawn("columns", classes=3)
    wide, long = ["id,rle_liver,rle_spleen"], ["id,organ,rle"]
    for name, split, photo, mask in examples:
        save(tmp_path / f"images/{name}.jpg", photo)
        liver, spleen = (layouts.run_lengths(mask == label) for label in (1, 2))
        wide.append(f"{name},{liver},{spleen}")
        long += [f"{name},liver,{liver}", f"{name},spleen,{spleen}"]
        with (tmp_path / f"{split}.txt").open("a") as file:
            file.write(f"{name}\n")
    (tmp_path / "masks.csv").write_text("\n".join(wide))
    check(tmp_path, examples, ["background", "liver", "spleen"])
    (tmp_path / "masks.csv").write_text("\n".join(long))
    with pytest.raises(ValueError, match="'organ' may be the class"):
        load(tmp_path)
    check(tmp_path, examples, ["background", "liver", "spleen"], label_column=["rle", "organ"])
