"""Looks for wrong labels and for copies in a data set, without training on it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit import data, outputs, training
from keras_vit.checkpoints import PRESETS, PresetName
from keras_vit.config import counted, listed
from keras_vit.data import duplicates, hashes_of, image_sources
from keras_vit.evaluation import audit_files, label_errors
from keras_vit.evaluation.search import encoder_of
from keras_vit.models import ImageModel, embedding_cache


@dataclasses.dataclass(frozen=True, eq=False)
class Audit:
    """What `audit` found. An image is named by its path, or else by its split and its index.

    Attributes:
        examples: The number of images.
        suspects: The images whose labels are likeliest to be wrong, the likeliest first. Each has
            its `image`, `split` and `label`, a `suggested` label, and a `score` that is above 0
            where the suggestion fits much better.
        groups: A dict for each group of copies, with its `images` and their `splits` and `labels`,
            and whether it is `exact`, `crosses_splits`, and `labels_differ`.

    Example:
        >>> audit("photos").suspects[0]["suggested"]  # doctest: +SKIP
        'cat'
    """

    examples: int
    suspects: list[dict[str, Any]]
    groups: list[dict[str, Any]]

    @property
    def duplicates(self) -> list[list[str]]:
        """The images of each group of copies."""
        return [group["images"] for group in self.groups]

    def __repr__(self) -> str:
        likely = sum(suspect["score"] > 0 for suspect in self.suspects)
        crossing, differing = (
            sum(group[key] for group in self.groups) for key in ("crosses_splits", "labels_differ")
        )
        return (
            f"Images: {self.examples:,}, of which {likely:,} look much more like another label.\n"
            f"Groups of copies: {len(self.groups):,}, of which {crossing:,} cross a split and "
            f"{differing:,} differ in their labels."
        )


def audit(dataset: Any, preset: Any = None, output: str | os.PathLike[str] | None = None) -> Audit:
    """Ranks likely wrong labels, and groups exact and near copies. It changes none of your files.

    Args:
        dataset: The result of `data.load`, or anything that it takes. All its splits take part.
        preset: The model that embeds the images, or anything that `from_preset` takes. The default
            is "dinov2_s14". Embeddings of files are cached.
        output: A folder for `suspects.csv`, `duplicates.csv` and the pictures in `audit.html`.

    Example:
        >>> audit("photos", output="audit").duplicates  # doctest: +SKIP
        [['photos/train/cat/1.jpg', 'photos/test/cat/9.jpg']]
    """
    if not isinstance(dataset, data.Dataset):
        dataset = data.load(dataset, validation_fraction=0)
    if dataset.division.left_out():  # Duplicates across splits are what it is to show.
        dataset = dataset.divided(dataset.division.as_given())
    if output is not None:
        outputs.check(Path(output) / name for name in audit_files.NAMES)
    splits = dataset.splits
    model = _default_encoder(dataset) if preset is None else encoder_of(preset)
    vectors = _embed(model, list(splits.values()))

    split_names = [name for name, split in splits.items() for _ in range(len(split))]
    images = [
        x
        for name, split in splits.items()
        for x in split.paths or (f"{name}/{i}" for i in range(len(split)))
    ]
    labels = label_errors.labels_of(dataset, list(splits.values()))
    hashes = hashes_of(split.images for split in splits.values())
    groups = duplicates.duplicate_sets(hashes)
    described = [
        {
            "images": [images[i] for i in group],
            "splits": [split_names[i] for i in group],
            "labels": [labels.of(i) for i in group],
            "exact": len(set(hashes["digest"][group])) == 1,
            "crosses_splits": len({split_names[i] for i in group}) > 1,
            "labels_differ": len({labels.of(i) for i in group}) > 1,
        }
        for group in groups
    ]
    described.sort(key=lambda group: (not group["labels_differ"], not group["crosses_splits"]))
    suspects = [
        {
            "image": images[i],
            "split": split_names[i],
            "label": labels.of(i),
            "suggested": suggested,
            "score": score,
        }
        for i, suggested, score in labels.suspects(vectors, _units(list(splits.values()), groups))
    ]
    found = Audit(len(images), suspects, described)
    if output is not None:
        audit_files.write(Path(output), dataset, str(found), suspects, described)
    return found


def _default_encoder(dataset: data.Dataset) -> ImageModel:
    """Returns the encoder that a default run starts from, so that the two share embeddings."""
    preset = training.get_recipe().preset
    assert preset is not None
    size = training.size_for_whole_images(PRESETS[preset].config(), dataset)
    options = {"num_classes": 0, "crop_fraction": None, "image_size": size, "dtype": "auto"}
    return ImageModel.from_preset(PresetName(preset), True, **options)


def _embed(model: ImageModel, splits: list[data.Split]) -> np.ndarray:
    sources = [image_sources(split) for split in splits]
    if all(split.paths for split in splits):  # In one piece, so that no copy need be joined.
        sources = [[path for paths in sources for path in paths]]
    parts = [embedding_cache.embed(model, images) for images in sources]
    if faults := [str(error) for part in parts for error in part.faults.values()]:
        raise ValueError(f"{counted(len(faults), 'image')} cannot be read:{listed(faults)}")
    return parts[0].vectors if len(parts) == 1 else np.concatenate([x.vectors for x in parts])


def _units(splits: list[data.Split], groups: list[list[int]]) -> np.ndarray:
    """Returns a number for each image that its copies share, and so does its `group_column`."""
    pairs, start = [(group[0], index) for group in groups for index in group], 0
    for split in splits:
        if (numbers := split.groups) is not None:
            _, firsts, which = np.unique(numbers, True, True)
            pairs += zip(start + firsts[which], range(start, start + len(split)), strict=True)
        start += len(split)
    return duplicates.components(start, *np.array(pairs, int).reshape(-1, 2).T)
