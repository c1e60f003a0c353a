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
from keras_vit.cli.box_files import BoxFolder
from keras_vit.cli.mask_folder import MaskFolder
from keras_vit.config import checks, output_names
from keras_vit.data import names
from keras_vit.images import as_pixels, boxes, label_maps, may_be_image, rescale_for
from keras_vit.inference import (
    UNREADABLE,
    Segmenter,
    forward,
    prefetched,
    readable_batches,
    top_k_classes,
    with_views,
)
from keras_vit.models import detector_of, source_size
from keras_vit.tasks import THRESHOLD

OnError = Callable[[Exception], None]
_BATCH = 16
_FLAGS = dict.fromkeys(("output", "tiles"), "a segmentation model's masks, or a detector's boxes")
_FLAGS |= dict.fromkeys(("threshold", "coco"), "a detector's boxes")


class Prediction(NamedTuple):
    """An image's prediction in each form: for JSON, for the terminal and for a table."""

    fields: dict[str, Any]
    lines: list[str]
    rows: list[list[Any]]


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

    flags: tuple[str, ...] = ()  # Those of `_FLAGS` that it takes.
    written = ""  # What --output gets.

    def __init__(self, model: Any, arguments: Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.run = with_views(model, model.config, arguments.views, _BATCH, alone=True)
        self.names = output_names(model.config)
        for flag, task in _FLAGS.items():
            if getattr(arguments, flag) is not None and flag not in self.flags:
                raise ValueError(
                    f"--{flag} is for {task}. For a table of this model's predictions, use --csv "
                    "FILE."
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

    def whole_images(
        self, paths: Iterable[str], on_error: OnError
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each readable image at its full size."""
        config = self.model.config
        for path in paths:
            try:
                pixels = as_pixels(path, config.channels, rescale=rescale_for(config))
            except UNREADABLE as error:
                on_error(error)
                continue
            yield path, pixels

    def _decode(self, row: np.ndarray) -> Prediction:
        pairs = top_k_classes(row, self.model.config, self.arguments.top_k)
        return Prediction(
            {"predictions": [{"label": label, "probability": prob} for label, prob in pairs]},
            [f"{prob:6.1%}  {label}" for label, prob in pairs],
            [list(itertools.chain(*pairs))],
        )


class _Numbers(Predictor):
    def columns(self) -> list[str]:
        return self.names

    def _decode(self, row: np.ndarray) -> Prediction:
        pairs = list(zip(self.columns(), row, strict=True))
        return Prediction(
            {"predictions": [{"label": name, "value": float(value)} for name, value in pairs]},
            [f"{name}: {value:.6g}" for name, value in pairs],
            [list(row)],
        )


class _Masks(Predictor):
    """The prediction is each class's share of the pixels. The masks go into a folder."""

    flags, written = ("output", "tiles"), "masks and overlays"

    def columns(self) -> list[str]:
        return self.names

    def each(self, paths: Iterator[str], on_error: OnError) -> Iterator[tuple[str, Prediction]]:
        model, arguments = self.model, self.arguments
        segmenter = Segmenter(self.run, model.config, source_size(model), 1, arguments.tiles)
        folder = arguments.output and MaskFolder(arguments.output, self.names, arguments.images)
        for path, pixels in self.whole_images(paths, on_error):
            [(_, mask)] = segmenter.each([pixels])
            counts = label_maps.count_values(mask)
            shares = [counts.get(label, 0) / mask.size for label in range(len(self.names))]
            ranked = sorted(zip(shares, self.names, strict=True), reverse=True)
            present = [{"label": name, "share": share} for share, name in ranked if share]
            lines = [f"{share:6.1%}  {name}" for share, name in ranked if share]
            files = folder.add(path, pixels, mask) if folder else {}
            yield path, Prediction({"predictions": present, **files}, lines, [shares])


class _Boxes(Predictor):
    """A table has a row for each box, or a blank one, so `data.load` reads it as labels."""

    flags, written = ("output", "tiles", "threshold", "coco"), "drawn boxes and detections.json"

    def columns(self) -> list[str]:
        return ["label", "score", "xmin", "ymin", "xmax", "ymax"]

    def each(self, paths: Iterator[str], on_error: OnError) -> Iterator[tuple[str, Prediction]]:
        arguments, detector = self.arguments, detector_of(self.model, 1, self.arguments.tiles)
        threshold = THRESHOLD if arguments.threshold is None else arguments.threshold
        checks.number("--threshold", threshold, 0, 1)
        if arguments.coco and not arguments.output:
            raise ValueError("--coco gives the ids in detections.json, so it needs --output DIR.")
        folder = arguments.output and BoxFolder(arguments, self.names, threshold)
        for path, pixels in self.whole_images(paths, on_error):
            [(_, size, found)] = detector.each([pixels])
            objects: list[dict[str, Any]] = []
            for row in found[found[:, 5] >= threshold]:
                box = (row[:4] * boxes.scale_of(size)).round(2).tolist()
                objects.append({"label": self.names[int(row[4])], "score": row[5], "box": box})
            lines = [f"{x['score']:.2f}  {x['label']}  {x['box']}" for x in objects]
            rows = [[x["label"], x["score"], *x["box"]] for x in objects] or [[""] * 6]
            files = folder.add(path, pixels, found) if folder else {}
            yield path, Prediction({"predictions": objects, **files}, lines or ["nothing"], rows)
        if folder:
            folder.close()


# By `Task.method`.
BY_METHOD = {"classify": Predictor, "estimate": _Numbers, "segment": _Masks, "detect": _Boxes}


def as_json(image: str, prediction: Prediction) -> str:
    """Returns one line."""
    return json.dumps({"image": image, **prediction.fields})


def as_text(image: str, prediction: Prediction) -> str:
    """Returns the image's name above a line for each label."""
    name = image.encode(errors="backslashreplace").decode()  # A file's name may be any bytes.
    return "\n".join([name, *(f"  {line}" for line in prediction.lines)])


@contextlib.contextmanager
def csv_writer(file: str, columns: list[str]) -> Iterator[Callable[[str, Prediction], None]]:
    """Yields a function that writes an image's rows."""
    outputs.check([file], "holds no predictions")
    with outputs.table(file, ["image", *columns]) as add:

        def write(image: str, prediction: Prediction) -> None:
            for cells in prediction.rows:
                add([image, *cells])

        yield write
