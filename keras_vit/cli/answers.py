"""`predict`'s stream of answers, and the forms in which it is written."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from keras_vit import outputs
from keras_vit.data import names
from keras_vit.images import may_be_image
from keras_vit.inference import ahead, forward, likeliest

Answer = list[tuple[str, float]]
_BATCH = 16
_HEADER = ["image", "label", "probability"]


def image_paths(
    arguments: Iterable[str], others: list[str], on_error: Callable[[Exception], None]
) -> Iterator[str]:
    """Yields each file that is named and each image in a folder, and notes the other files."""
    for argument in arguments:
        if not os.path.isdir(folder := os.path.expanduser(argument)):
            yield argument
            continue
        for path in names.files(folder, on_error):
            if may_be_image(path):
                yield path
            else:
                others.append(path)


def stream(
    model: Any, paths: Iterator[str], top_k: int, on_error: Callable[[Exception], None]
) -> Iterator[tuple[str, Answer]]:
    """Yields each readable image's answer, a batch at a time."""

    def readable() -> Iterator[tuple[str, np.ndarray]]:
        for path, pixels in ahead(paths, model.config, _BATCH):
            try:
                yield path, pixels.result()
            except (ValueError, OSError, ImportError) as error:
                on_error(error)

    remaining = readable()
    while batch := list(itertools.islice(remaining, _BATCH)):
        read, images = zip(*batch, strict=True)
        logits = forward(model, np.stack(images, dtype="float32"), _BATCH, alone=True)
        yield from zip(read, (likeliest(row, model.config, top_k) for row in logits), strict=True)


def as_json(image: str, answer: Answer) -> str:
    """Returns one line."""
    predictions = [{"label": label, "probability": chance} for label, chance in answer]
    return json.dumps({"image": image, "predictions": predictions})


def as_text(image: str, answer: Answer) -> str:
    """Returns the image's name above a line for each label."""
    name = image.encode(errors="backslashreplace").decode()  # A file's name may be any bytes.
    return "\n".join([name, *(f"  {chance:6.1%}  {label}" for label, chance in answer)])


@contextlib.contextmanager
def csv_writer(file: str, top_k: int) -> Iterator[Callable[[str, Answer], None]]:
    """Yields a function that writes an image's row."""
    outputs.check([file], "holds no predictions")
    further = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in _HEADER[1:]]
    with outputs.table(file, [*_HEADER, *further]) as add:
        yield lambda image, answer: add([image, *itertools.chain(*answer)])
