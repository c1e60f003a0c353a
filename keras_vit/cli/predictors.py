"""The predictions of `keras-vit predict` for each task, as text, JSON and CSV."""

import contextlib
import itertools
import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_vit import outputs
from keras_vit.cli.mask_folder import MaskFolder
from keras_vit.config import output_names
from keras_vit.data import names
from keras_vit.images import as_pixels, label_maps, may_be_image, rescale_for
from keras_vit.inference import (
    UNREADABLE,
    Segmenter,
    forward,
    prefetched,
    readable_batches,
    top_k_classes,
    with_views,
)
from keras_vit.models import source_size
from keras_vit.tasks import task_of

OnError = Callable[[Exception], None]
_BATCH = 16


class Prediction(NamedTuple):
    """An image's prediction in each form: for JSON, for the terminal and for a table."""

    fields: dict[str, Any]
    lines: list[str]
    cells: list[Any]


def image_paths(
    arguments: Iterable[str], non_images: list[str], on_error: OnError
) -> Iterator[str]:
    """Yields each file that is named and each image in a folder, and collects the other files."""
    for argument in arguments:
        if not os.path.isdir(folder := os.path.expanduser(argument)):
            yield argument
            continue
        for path in names.files(folder, on_error):
            if may_be_image(path):
                yield path
            else:
                non_images.append(path)


class Predictor:
    """Predicts each image's top classes. Subclasses predict for the other tasks."""

    def __init__(self, model: Any, arguments: Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.run = with_views(model, model.config, arguments.views, _BATCH, alone=True)
        self.names = output_names(model.config)
        if not task_of(model.config).gives_masks and (
            arguments.output or arguments.tiles is not None
        ):
            raise ValueError(
                "--output and --tiles are for a segmentation model's masks. For a table of this "
                "model's answers, use --csv FILE."
            )

    def columns(self) -> list[str]:
        """Returns the CSV header for a prediction's cells."""
        ranks = range(2, min(self.arguments.top_k, len(self.names)) + 1)
        first = ["label", "probability"]
        return [*first, *(f"{name}_{rank}" for rank in ranks for name in first)]

    def each(self, paths: Iterator[str], on_error: OnError) -> Iterator[tuple[str, Prediction]]:
        """Yields each readable image's prediction."""
        return ((path, self._decode(row)) for path, row in self.outputs(paths, on_error))

    def outputs(self, paths: Iterable[str], on_error: OnError) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the model's outputs for each readable image, a batch at a time."""
        loaded = prefetched(paths, self.model.config, _BATCH)
        for batch, pixels in readable_batches(loaded, _BATCH, lambda _, error: on_error(error)):
            yield from zip(batch, forward(self.run, pixels, _BATCH, alone=True), strict=True)

    def _decode(self, row: np.ndarray) -> Prediction:
        pairs = top_k_classes(row, self.model.config, self.arguments.top_k)
        return Prediction(
            {"predictions": [{"label": label, "probability": prob} for label, prob in pairs]},
            [f"{prob:6.1%}  {label}" for label, prob in pairs],
            list(itertools.chain(*pairs)),
        )


class _Numbers(Predictor):
    def columns(self) -> list[str]:
        return self.names

    def _decode(self, row: np.ndarray) -> Prediction:
        pairs = list(zip(self.columns(), row, strict=True))
        return Prediction(
            {"predictions": [{"label": name, "value": float(value)} for name, value in pairs]},
            [f"{name}: {value:.6g}" for name, value in pairs],
            list(row),
        )


class _Masks(Predictor):
    """The prediction is each class's share of the pixels. The masks go into a folder."""

    def columns(self) -> list[str]:
        return self.names

    def each(self, paths: Iterator[str], on_error: OnError) -> Iterator[tuple[str, Prediction]]:
        model, arguments = self.model, self.arguments
        segmenter = Segmenter(self.run, model.config, source_size(model), 1, arguments.tiles)
        folder = arguments.output and MaskFolder(arguments.output, self.names, arguments.images)
        rescale = rescale_for(model.config)
        for path in paths:
            try:
                pixels = as_pixels(path, model.config.channels, rescale=rescale)
            except UNREADABLE as error:
                on_error(error)
                continue
            [(_, mask)] = segmenter.each([pixels])
            counts = label_maps.count_values(mask)
            shares = [counts.get(label, 0) / mask.size for label in range(len(self.names))]
            ranked = sorted(zip(shares, self.names, strict=True), reverse=True)
            present = [{"label": name, "share": share} for share, name in ranked if share]
            lines = [f"{share:6.1%}  {name}" for share, name in ranked if share]
            files = folder.add(path, pixels, mask) if folder else {}
            yield path, Prediction({"predictions": present, **files}, lines, shares)


# By `Task.method`.
BY_METHOD = {"classify": Predictor, "estimate": _Numbers, "segment": _Masks}


def as_json(image: str, prediction: Prediction) -> str:
    """Returns one line."""
    return json.dumps({"image": image, **prediction.fields})


def as_text(image: str, prediction: Prediction) -> str:
    """Returns the image's name above a line for each label."""
    name = image.encode(errors="backslashreplace").decode()  # A file's name may be any bytes.
    return "\n".join([name, *(f"  {line}" for line in prediction.lines)])


@contextlib.contextmanager
def csv_writer(file: str, columns: list[str]) -> Iterator[Callable[[str, Prediction], None]]:
    """Yields a function that writes an image's row."""
    outputs.check([file], "holds no predictions")
    with outputs.table(file, ["image", *columns]) as add:
        yield lambda image, prediction: add([image, *prediction.cells])
