"""Writes a data set of photos and masks as each known tool or benchmark would.

A writer takes a folder, the examples, the class names and an encoding, and returns any options that
`data.load` needs. A photo's name is its number.
"""

import json
from itertools import groupby
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.scenes import save

CELL = 4
COLOURS = np.array([(0, 0, 0), (250, 50, 80), (40, 200, 90), (10, 60, 220), (90, 90, 10)], "uint8")
SHORT = {"train": "train", "validation": "val", "test": "test"}


class Example(NamedTuple):
    name: str
    split: str
    photo: np.ndarray
    mask: np.ndarray


def random_examples(rng, classes):
    """Each class is in each mask, in squares that show in the photo."""
    examples = []
    numbers = rng.choice(500, 7, replace=False)
    for number, split in zip(numbers, [*SHORT, *rng.choice(list(SHORT), 4)], strict=True):
        rows, columns = rng.integers(4, 8, 2)
        cells = rng.permutation(rows * columns).reshape(rows, columns) % classes
        mask = cells.astype("uint8").repeat(CELL, 0).repeat(CELL, 1)
        photo = COLOURS[mask] // 2 + rng.integers(0, 40, (*mask.shape, 3), "uint8")
        examples.append(Example(f"{number:04}", str(split), photo, mask))
    return examples


def with_palette(mask, colours=COLOURS):
    picture = Image.fromarray(mask)
    picture.putpalette(colours.tobytes())
    return picture


def _plain(names):
    return "\n".join(names)


def _by_colour(names):
    return "\n".join(f"{x}:{r},{g},{b}::" for x, (r, g, b) in zip(names, COLOURS, strict=False))


def _by_value(names):
    return "id,name\n" + "\n".join(f"{40 * index + 3},{name}" for index, name in enumerate(names))


# How a mask is stored, and the table of classes that goes with it.
ENCODINGS = {
    "indices": (lambda mask: mask, _plain),
    "16 bits": (lambda mask: mask.astype("uint16"), _plain),
    "three planes": (lambda mask: np.dstack([mask] * 3), _plain),
    "palette": (with_palette, _plain),
    "palette from white": (lambda mask: with_palette(mask, 255 - COLOURS), _plain),
    "from 1": (lambda mask: mask + 1, _plain),
    "colours": (lambda mask: COLOURS[mask], _by_colour),
    "spread values": (lambda mask: 40 * mask + 3, _by_value),
}


def _soft(mask):
    white = mask * np.uint8(255)
    is_edge = mask != np.roll(mask, 1, axis=1)
    is_edge[:, 0] = False
    noise = np.random.default_rng(0).integers(33, 120, mask.shape, "uint8")
    return np.where(is_edge, np.where(mask, 255 - noise, noise), white)


def _stray(mask):
    white = mask * np.uint8(255)
    white[tuple(np.argwhere(mask == 0)[0])] = 1
    return white


def _any_depth(mask):
    return [mask > 0, mask * np.uint8(255), mask * np.uint16(65535)][mask.shape[1] // CELL % 3]


TWO_CLASSES = {
    "white": (lambda mask: mask * np.uint8(255), _plain),
    "soft": (_soft, _plain),
    "stray": (_stray, _plain),
    "mixed depths": (_any_depth, _plain),
}


def in_files(photo_path, mask_path, table="classes.txt", lists=None):
    def write(root, examples, names, encoding):
        stored, listed = encoding
        for name, split, photo, mask in examples:
            fields = {"name": name, "split": SHORT[split], "Split": split.title()}
            save(root / photo_path.format(**fields), photo, quality=95)
            save(root / mask_path.format(**fields), stored(mask))
            if lists:
                (path := root / lists.format(**fields)).parent.mkdir(parents=True, exist_ok=True)
                with path.open("a") as file:
                    file.write(f"{name}\n")
        (root / table).write_text(listed(names))
        return {}

    return write


def _voc(table, lists):
    paired = in_files("JPEGImages/{name}.jpg", "SegmentationClass/{name}.png", table, lists)

    def write(root, examples, names, encoding):
        for name, _, photo, mask in examples:
            save(root / f"SegmentationObject/{name}.png", with_palette(mask[::-1].copy()))
            save(root / f"SegmentationClassVisualization/{name}.jpg", photo)
        (root / "ImageSets/Main").mkdir(parents=True)
        (root / "ImageSets/Main/train.txt").write_text("\n".join(x.name for x in examples))
        return paired(root, examples, names, encoding)

    return write


def _table(root, examples, names, encoding):
    in_files("a/{name}.png", "b/x{name}y.png")(root, examples, names, encoding)
    rows = [f"a/{x.name}.png,b/x{x.name}y.png,{x.split}" for x in examples]
    (root / "pairs.csv").write_text("\n".join(["image,mask,split", *rows]))
    return {}


OF_FILES = {
    "split first": in_files("{split}/images/{name}.jpg", "{split}/masks/{name}.png"),
    "kind first": in_files("img_dir/{split}/{name}.png", "ann_dir/{split}/{name}.png"),
    "labels beside": in_files("{split}/{name}.png", "{split}_labels/{name}_L.png"),
    "named beside": in_files("{split}/{name}.png", "{split}/{name}_mask.png"),
    "format beside": in_files("{split}/Imgs/{name}.jpg", "{split}/Imgs/{name}.png"),
    "long names": in_files("Skin_{Split}_Input/{name}.jpg", "Skin_{Split}_GT/{name}_seg.png"),
    "any names": in_files("{split}/vorher/{name}.png", "{split}/umriss/{name}.png"),
    "split in the name": in_files("{split}_{name}.bmp", "{split}_{name}_anno.png"),
    "lists": in_files("images/{name}.jpg", "masks/{name}.png", lists="{split}.txt"),
    "LabelMe": _voc("class_names.txt", "ImageSets/Segmentation/{split}.txt"),
    "CVAT": _voc("labelmap.txt", "ImageSets/Segmentation/{Split}.txt"),
    "table": _table,
}


def _one_for_each_class(root, examples, names):
    for name, split, photo, mask in examples:
        save(root / f"{split}/images/{name}.jpg", photo)
        for label, kind in list(enumerate(names))[1:]:
            save(root / f"{split}/masks/{kind}/{name}.png", mask == label)
    return {"class_names": names}


def _one_for_each_object(root, examples, names):
    for name, split, photo, mask in examples:
        save(root / f"{split}/scan{name}/images/{name}.png", photo)
        is_left = np.arange(mask.shape[1]) < 6
        save(root / f"{split}/scan{name}/masks/f3a.png", mask * is_left)
        save(root / f"{split}/scan{name}/masks/9c1.png", mask * ~is_left)
    return {"class_names": names}


def _cityscapes(root, examples, names):
    ids = np.array([7, 11, 24, 26, 33], "uint8")
    for name, split, photo, mask in examples:
        stem = f"{SHORT[split]}/bonn/bonn_{name}"
        save(root / f"leftImg8bit/{stem}_leftImg8bit.png", photo)
        save(root / f"gtFine/{stem}_gtFine_labelIds.png", ids[mask])
        save(root / f"gtFine/{stem}_gtFine_color.png", COLOURS[mask])
    return {"class_names": dict(zip(names, ids.tolist(), strict=False))}


def _ade20k(root, examples, names):
    for name, split, photo, mask in examples:
        save(root / f"images/{split}/ADE_{name}.jpg", photo)
        save(root / f"annotations/{split}/ADE_{name}.png", mask + 1)
    rows = [f"{index}\t0.1\t9\t9\t{name}, other word" for index, name in enumerate(names, 1)]
    (root / "objectInfo150.txt").write_text("\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]))
    return {}


def _polygons(shown):
    corners = np.argwhere(shown[::CELL, ::CELL]) * CELL
    return [[x, y, x + CELL, y, x + CELL, y + CELL, x, y + CELL] for y, x in corners.tolist()]


def _counts(shown):
    runs = [len(list(run)) for _, run in groupby(shown.ravel("F"))]
    return {"size": shown.shape, "counts": [0] * int(shown[0, 0]) + runs}


def _compressed(shown):
    from pycocotools import mask

    runs = mask.encode(np.asfortranarray(shown, "uint8"))
    return runs | {"counts": runs["counts"].decode()}


def coco(outline, index_path="annotations/instances_{split}2017.json", folder="{split}2017"):
    def write(root, examples, names):
        categories = [{"id": 3 * i, "name": name} for i, name in enumerate(names) if i]
        for split, short in SHORT.items():
            images, objects = [], []
            for number, (name, own, photo, mask) in enumerate(examples):
                if own != split:
                    continue
                save(root / folder.format(split=short) / f"{name}.jpg", photo)
                size = {"height": mask.shape[0], "width": mask.shape[1]}
                images.append({"id": number, "file_name": f"{name}.jpg", **size})
                for label in range(1, len(names)):
                    shape = outline(mask == label)
                    objects.append(
                        {"image_id": number, "category_id": 3 * label, "segmentation": shape}
                    )
            (path := root / index_path.format(split=short)).parent.mkdir(exist_ok=True)
            content = {"images": images, "annotations": objects, "categories": categories}
            path.write_text(json.dumps(content))
        return {}

    return write


def run_lengths(shown, order="F"):
    changes = np.flatnonzero(np.diff(shown.ravel(order), prepend=False, append=False))
    return " ".join(f"{a + 1} {b - a}" for a, b in changes.reshape(-1, 2))


def _kaggle(header, row, order="F"):
    def write(root, examples, names):
        rows = [header]
        for name, split, photo, mask in examples:
            save(root / f"train_images/{name}.jpg", photo, quality=95)
            for label, kind in list(enumerate(names))[1:]:
                runs = run_lengths(mask == label, order)
                rows.append(row.format(name=name, label=label, kind=kind, runs=runs, split=split))
        (root / "train.csv").write_text("\n".join(rows))
        return {"class_names": names}

    return write


OF_THEIR_OWN = {
    "a mask for each class": _one_for_each_class,
    "a mask for each object": _one_for_each_object,
    "Cityscapes": _cityscapes,
    "ADE20K": _ade20k,
    "COCO polygons": coco(_polygons),
    "COCO in folders": coco(_polygons, "{split}2017/annotations.json"),
    "COCO counts": coco(_counts, "{split}.json", "images"),
    "COCO from Roboflow": coco(_compressed, "{split}/_annotations.coco.json", "{split}"),
    "Kaggle": _kaggle("ImageId,ClassId,EncodedPixels,split", "{name}.jpg,{label},{runs},{split}"),
    "Kaggle joined": _kaggle("Image_Label,EncodedPixels,split", "{name}.jpg_{kind},{runs},{split}"),
    "Kaggle by rows": _kaggle("id,class,rle,split", "{name},{kind},{runs},{split}", "C"),
}
