"""ImageNet accuracy under the reassessed labels of Beyer et al. (arXiv 2006.07159)."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.backend import graph_function, tf
from keras_vit.config import config_of, some
from keras_vit.data import (
    Classes,
    ImageStream,
    Location,
    Split,
    StreamLabels,
    class_labels,
    from_files,
    pipeline,
    tfds,
)
from keras_vit.inference import outputs_for_batches
from keras_vit.models import guards


def imagenet_real(
    model: keras.Model,
    images: Location = None,
    labels: Location = None,
    *,
    data_dir: Location = None,
    batch_size: int = 32,
    verbose: bool = False,
) -> dict[str, Any]:
    """Returns the ReaL `accuracy`, and the number of `examples` that have a label.

    A prediction is right if it is any of the image's labels.

    Args:
        model: A classifier of ImageNet's 1,000 classes in their usual order.
        images: A folder with `ILSVRC2012_val_00000001.JPEG` and so on, at any depth. Without
            it, TFDS's `imagenet2012_real` is read.
        labels: With `images`, the label file `real.json`.
        data_dir: Where TFDS keeps its files.
        batch_size: Images computed at once.
        verbose: Whether to show a progress bar.

    Example:
        >>> imagenet_real(model, "imagenet/val", "real.json")["examples"]  # doctest: +SKIP
        46837
    """
    config = config_of(model)
    if config.num_classes != 1000:
        raise ValueError(
            f"ReaL needs ImageNet's 1,000 classes. The model has {config.num_classes}."
        )
    if not class_labels.has_imagenet_order(config):
        raise ValueError(
            'ReaL needs ImageNet\'s classes in their usual order, which starts with "tench". The '
            f"model's are {some(config.class_names or ())}."
        )
    guards.check_takes_pixels(model)
    guards.check_trained(model)
    if images is not None and labels is not None:
        split, real_labels = _from_files(Path(images).expanduser(), Path(labels).expanduser())
    elif images is None and labels is None:
        split, real_labels = _from_tfds(data_dir)
    else:
        raise ValueError("Pass both `images` and `labels`, or neither to read from TFDS.")

    found = outputs_for_batches(model, pipeline.prepare(split, config, batch_size), verbose)
    predictions = np.concatenate([scores.argmax(axis=1) for *_, scores in found])
    right = [label in accepted for label, accepted in zip(predictions, real_labels, strict=True)]
    return {"accuracy": float(np.mean(right)), "examples": len(right)}


def _from_files(folder: Path, file: Path) -> tuple[Split, list[Any]]:
    try:
        entries = json.loads(file.read_bytes())
        valid = all(isinstance(x, list) and all(c in range(1000) for c in x) for x in entries)
    except (ValueError, TypeError):
        valid = False
    if not valid or not any(entries):
        raise ValueError(f"{file} must be a JSON list with a list of class indices for each image.")

    wanted = {f"ilsvrc2012_val_{i:08}": entry for i, entry in enumerate(entries, 1) if entry}
    paths = {path.stem.lower(): str(path) for path in folder.rglob("*")}
    if missing := [name for name in wanted if name not in paths]:
        raise FileNotFoundError(
            f"{folder} lacks {len(missing):,} of the {len(wanted):,} labelled images, such as "
            f"ILSVRC2012_val_{missing[0][-8:]}.JPEG."
        )
    firsts = np.array([entry[0] for entry in wanted.values()])
    files = from_files([paths[name] for name in wanted])
    return Split(files, Classes(firsts)), list(wanted.values())


def _from_tfds(data_dir: Location) -> tuple[Split, list[Any]]:
    builder = tfds.find("imagenet2012_real", data_dir)
    tfds.fetch(builder)
    records = tfds.read(builder, "validation", "image", ["real_label"])
    records = records.filter(graph_function(lambda x: tf.size(x["real_label"]) > 0))
    real_labels = list(records.map(graph_function(lambda x: x["real_label"])).as_numpy_iterator())
    first = graph_function(lambda x: {"image": x["image"], "label": x["real_label"][0]})
    records, count = records.map(first), len(real_labels)
    return Split(ImageStream(records, count), Classes(StreamLabels(records, count))), real_labels
