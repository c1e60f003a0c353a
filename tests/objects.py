"""Images of coloured rectangles, with their boxes in each format."""

import json

import numpy as np
import pandas as pd

from tests.scenes import NAMES, PAINTS, save


def objects(count, size=(48, 64), sides=(12, 24), most=2, seed=0):
    """Returns images, and for each its (x1, y1, x2, y2, class) rows. No two boxes overlap."""
    rng, images, lists = np.random.default_rng(seed), [], []
    for index in range(count):
        image, rows = rng.integers(110, 140, (*size, 3), "uint8"), []
        for number in range(most):
            width, height = rng.integers(*sides, 2).tolist()
            x, y = rng.integers([size[1] - width, size[0] - height]).tolist()
            if all(x > r[2] or r[0] > x + width or y > r[3] or r[1] > y + height for r in rows):
                image[y : y + height, x : x + width] = PAINTS[(index + number) % 3]
                rows.append((x, y, x + width, y + height, (index + number) % 3))
        images.append(image)
        lists.append(rows)
    return images, lists


def as_array(images, lists):
    """Returns the boxes as `fit` takes them."""
    labels = np.full((len(lists), max(map(len, lists)), 5), -1.0)
    for own, image, rows in zip(labels, images, lists, strict=True):
        own[: len(rows)] = np.reshape(rows, (-1, 5)) / [*image.shape[1::-1] * 2, 1]
    return labels


def _saved(folder, images):
    return [save(folder / f"{index:02}.png", image).name for index, image in enumerate(images)]


def write_coco(root, images, lists, ids=(1, 2, 3), name="annotations.json"):
    content = {"info": {}, "images": [], "annotations": []}
    content["categories"] = [{"id": i, "name": x} for i, x in zip(ids, NAMES, strict=True)]
    for index, file in enumerate(_saved(root / "images", images)):
        height, width, _ = images[index].shape
        entry = {"id": 7 * index, "file_name": file, "height": height, "width": width}
        content["images"].append(entry)
        for x1, y1, x2, y2, label, *crowd in lists[index]:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, "iscrowd": sum(crowd)}
            box |= {"id": len(content["annotations"]) + 1, "category_id": ids[label]}
            content["annotations"].append(box | {"image_id": 7 * index})
    (root / name).write_text(json.dumps(content))
    return root


def voc_text(rows, size):
    text = "<annotation><size><height>{}</height><width>{}</width></size>".format(*size)
    for *corners, label in rows:
        box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
        text += f"<object><name>{NAMES[label]}</name><bndbox>{box}</bndbox></object>"
    return f"{text}</annotation>"


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_voc(root, images, lists):
    for file, image, rows in zip(_saved(root / "JPEGImages", images), images, lists, strict=True):
        write_text(root / f"Annotations/{file[:-4]}.xml", voc_text(rows, image.shape))
    return root


def write_yolo(root, images, lists, settings=f"names: {NAMES}"):
    _saved(root / "images", images)
    for index, rows in enumerate(as_array(images, lists)):
        lines = [
            f"{label:g} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n"
            for x1, y1, x2, y2, label in rows[rows[:, 4] >= 0]
        ]
        if lines:
            write_text(root / f"labels/{index:02}.txt", "".join(lines))
    if settings:
        write_text(root / "data.yaml", settings)
    return root


def frame_of(root, images, lists):
    """Returns a table as TensorFlow's tutorials have it."""
    rows = []
    for file, image, own in zip(_saved(root, images), images, lists, strict=True):
        start = (file, image.shape[1], image.shape[0])
        rows += [(*start, NAMES[label], *corners) for *corners, label in own] or [
            (*start, *[None] * 5)
        ]
    header = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    return pd.DataFrame(rows, columns=header)


def write_table(root, images, lists):
    frame_of(root, images, lists).to_csv(root / "_annotations.csv", index=False)
    return root


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo, "table": write_table}
