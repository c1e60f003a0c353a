"""Matches a split's classes to a model's outputs."""

import re

import numpy as np

from keras_vit.config import ModelConfig, check_range, some, warn
from keras_vit.data.names import normal
from keras_vit.data.splits import Split
from keras_vit.data.streams import StreamSplit


def head_indices(split: Split, config: ModelConfig, strict: bool) -> np.ndarray | None:
    """Returns the output for each of the split's classes, or `None` if that is its label.

    Classes are matched by name where both sides have names. Names that the model lacks are an
    error if `strict`, and otherwise a warning, since the labels may not be wanted at all.
    """
    ours, theirs = config.class_names, split.class_names
    if not config.num_classes:
        return None
    # A bare `ModelConfig` stands for some other Keras model, whose loss is its owner's affair.
    if strict and split.multi_label and not config.multi_label and type(config) is not ModelConfig:
        raise ValueError(
            "The data has several labels for each image, but the model picks one class. Build "
            "it with `multi_label=True`, or call `model.reconfigure(multi_label=True)`."
        )
    if ours and theirs and list(ours) != theirs and not _is_imagenet(theirs, len(ours)):
        outputs = {normal(name): index for index, name in enumerate(ours)}
        outputs |= {name: index for index, name in enumerate(ours)}
        unknown = [name for name in theirs if name not in outputs]
        if not unknown:
            return np.array([outputs[name] for name in theirs])
        message = (
            f"The data has classes that the model does not: {some(unknown)}. The model's are "
            f"{some(list(ours))}. To fine-tune, build it with `class_names=dataset.class_names`."
        )
        if strict or len(theirs) > config.num_classes:
            raise ValueError(message)
        warn(message)
    if split.multi_label and len(theirs) not in (0, config.num_classes):
        raise ValueError(
            f"The model has {config.num_classes} classes and the data has {len(theirs)}. Build "
            "it with `class_names=dataset.class_names`."
        )
    if isinstance(split, StreamSplit):  # Its labels are checked as they pass.
        check_range(np.arange(len(theirs)), max(config.num_classes, 2))
    elif split.labels is not None and split.labels.ndim == 1:
        check_range(split.labels, max(config.num_classes, 2))
    return None


def _is_imagenet(names: list[str], outputs: int) -> bool:
    """ImageNet's folders and TFDS give WordNet ids, whose sorted order is the label order."""
    return len(names) == outputs == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in names)
