"""The predictions of `keras-vit predict` for each task, as text, JSON and CSV."""

import contextlib
import functools
import itertools
import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_vit import outputs, plotting
from keras_vit.cli.box_files import BoxFolder
from keras_vit.cli.image_folder import ImageFolder, figure_for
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
from keras_vit.models import anomaly_statistics, detector_of, source_size, with_features
from keras_vit.tasks import FALSE_ALARMS, THRESHOLD, anomaly_map, image_scores

OnError = Callable[[Exception], None]
_BATCH = 16
_FLAGS = {
    "output": "masks, boxes or heat maps",
    "tiles": "masks or boxes",
    "threshold": "a detector's boxes",
    "coco": "a detector's boxes",
    "false_alarms": "a model of anomalies, or a classifier that a run has trained",
}
_VERDICT = ["anomaly_score", "is_anomalous"]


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
    """What the tasks share. A subclass has `columns`, and `_decode` or `each`."""

    flags: tuple[str, ...] = ()  # Those of `_FLAGS` that it takes.
    written = ""  # What --output gets.
    prints_beside_output = False

    def __init__(self, model: Any, arguments: Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.run = with_views(model, model.config, arguments.views, _BATCH, alone=True)
        self.names = output_names(model.config)
        for flag, task in _FLAGS.items():
            if getattr(arguments, flag) is not None and flag not in self.flags:
                raise ValueError(
                    f"--{flag.replace('_', '-')} is for {task}. For a table of this "
                    "model's predictions, use --csv FILE."
                )

    def columns(self) -> list[str]:
        """Returns the CSV header for a prediction's cells."""
        return self.names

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
        raise NotImplementedError

    @functools.cached_property
    def threshold(self) -> float:
        """The anomaly score past which an image is marked."""
        share = self.arguments.false_alarms
        return self.model.anomaly_threshold(FALSE_ALARMS if share is None else share)


class _Classes(Predictor):
    """A model that knows its training images also marks those that are unlike them."""

    flags = ("false_alarms",)

    def __init__(self, model: Any, arguments: Namespace) -> None:
        super().__init__(model, arguments)
        self.statistics = statistics = anomaly_statistics.of(model)
        if not statistics or len(statistics.normal_scores) < 2:
            self.statistics = None
            if arguments.false_alarms is not None:
                model.anomaly_threshold()  # It says what is missing.
            return
        both, averaged = with_features(model), self.run

        def run(images: np.ndarray) -> np.ndarray:
            outputs = forward(both, images, _BATCH, alone=True).copy()
            if arguments.views > 1:
                outputs[:, : len(self.names)] = averaged(images)
            return outputs

        self.run = run

    def columns(self) -> list[str]:
        ranks = range(2, min(self.arguments.top_k, len(self.names)) + 1)
        first = ["label", "probability"]
        others = (f"{name}_{rank}" for rank in ranks for name in first)
        return [*first, *others, *(_VERDICT if self.statistics else ())]

    def _decode(self, row: np.ndarray) -> Prediction:
        logits, features = np.split(row, [len(self.names)])
        pairs = top_k_classes(logits, self.model.config, self.arguments.top_k)
        fields: dict[str, Any] = {"predictions": [{"label": x, "probability": p} for x, p in pairs]}
        lines = [f"{prob:6.1%}  {label}" for label, prob in pairs]
        cells = list(itertools.chain(*pairs))
        if self.statistics:
            score = float(self.statistics.scores(features[None])[0])
            verdict = [score, score > self.threshold]
            fields, cells = fields | dict(zip(_VERDICT, verdict, strict=True)), cells + verdict
            if score > self.threshold:
                limit = f"its anomaly score of {score:.3g} is past {self.threshold:.3g}"
                lines.append(f"It may be none of these: {limit}.")
        return Prediction(fields, lines, [cells])


class _Anomalies(Predictor):
    flags, written = ("output", "false_alarms"), "heat maps"
    prints_beside_output = True

    def columns(self) -> list[str]:
        return _VERDICT

    def each(self, paths: Iterator[str], on_error: OnError) -> Iterator[tuple[str, Prediction]]:
        arguments = self.arguments
        folder = arguments.output and ImageFolder(arguments.output, arguments.images)
        for path, distances in self.outputs(paths, on_error):
            score = float(image_scores(distances[None])[0])
            cells = [score, score > self.threshold]
            fields: dict[str, Any] = dict(zip(_VERDICT, cells, strict=True))
            verdict = "anomalous" if score > self.threshold else "normal"
            line = f"{verdict}: a score of {score:.3f}, against a threshold of {self.threshold:.3f}"
            for _, pixels in self.whole_images([path] if folder else [], on_error):
                file = folder.files_for(path, heat_map="_heat.jpg")["heat_map"]
                figure, step = figure_for(pixels)
                plotting.show(ax := figure.axes[0], shown := pixels[::step, ::step], line)
                plotting.draw_heat(ax, anomaly_map(distances, shown.shape), self.threshold)
                outputs.write(file, figure.savefig)
                fields["heat_map"] = str(file)
            yield path, Prediction(fields, [line], [cells])


class _Numbers(Predictor):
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
BY_METHOD = {
    "classify": _Classes,
    "anomaly_map": _Anomalies,
    "estimate": _Numbers,
    "segment": _Masks,
    "detect": _Boxes,
}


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
