"""The command `predict`, for images and for a table that asks for answers."""

import contextlib
import sys
from argparse import Namespace
from typing import Any

from keras_vit import data as datasets
from keras_vit import outputs, training
from keras_vit.cli import predictors
from keras_vit.cli.submission import Submission
from keras_vit.config import checks, say, warn
from keras_vit.inference import with_progress
from keras_vit.models import guards, zero_shot
from keras_vit.tasks import task_of


class ReportedError(Exception):
    """Ends a command that has told of its faults as it met them."""


def predict(arguments: Namespace) -> None:
    """Give a model's answers for images, and for the images in folders."""
    checks.integer("--top-k", arguments.top_k)
    others, count, faults = list[str](), 0, 0
    requests = _requests(arguments)
    with contextlib.redirect_stdout(sys.stderr):
        model = open_named(arguments.model, arguments.classes)
        guards.check_head(model)

    def tell(error: Exception) -> None:
        nonlocal faults
        faults += 1
        print(f"keras-vit: error: {error}", file=sys.stderr)

    paths = predictors.image_paths(arguments.images, others, tell)
    predictor = predictors.BY_METHOD[task_of(model.config).method](model, arguments)
    if requests:
        _hand_in(requests, predictor, arguments)
        return
    table = predictors.csv_writer(arguments.csv, predictor.columns()) if arguments.csv else None
    with table or contextlib.nullcontext() as write:
        for image, answer in predictor.each(paths, tell):
            count += 1
            if write:
                write(image, answer)
            if arguments.json or not (write or arguments.output):
                form = predictors.as_json if arguments.json else predictors.as_text
                print(form(image, answer), flush=True)
        if others:
            warn(f"{len(others):,} files are not images, such as {others[0]}.")
        if not count:  # Raised here, it leaves an earlier file of predictions as it is.
            where = ", ".join(arguments.images)
            raise ReportedError if faults else ValueError(f"There are no images in {where}.")
    images = "one image" if count == 1 else f"{count:,} images"
    if arguments.csv and not arguments.json:
        print(f"The predictions for {images} are in {arguments.csv}")
    if arguments.output and not arguments.json:
        print(f"The masks and overlays of {images} are in {arguments.output}")
    if faults:
        raise ReportedError


def _requests(arguments: Namespace) -> datasets.Requests | None:
    """Returns the table that `predict` was given in place of images, if it was."""
    tables = [x for x in arguments.images if x.lower().endswith((".csv", ".tsv", ".jsonl"))]
    options = (
        arguments.image_folder,
        arguments.file_column,
        arguments.sample,
        arguments.probabilities,
    )
    if not tables and any(options):
        raise ValueError(
            "--images, --file-column, --sample-submission and --probabilities are for a table "
            "of images, such as test.csv."
        )
    if tables and arguments.images[1:]:
        raise ValueError(
            "Pass a table alone. If its images are elsewhere, name their folder with --images."
        )
    return (
        datasets.read_requests(tables[0], arguments.image_folder, arguments.file_column)
        if tables
        else None
    )


def _hand_in(
    requests: datasets.Requests, predictor: predictors.Predictor, arguments: Namespace
) -> None:
    """Writes a row for each of a table's rows, or nothing: a part would only be rejected later."""
    config = predictor.model.config
    if task_of(config).is_dense or not arguments.csv or arguments.json:
        raise ValueError(
            "A table's answers are classes or numbers, and go into a table: add --csv FILE. For "
            "masks or for --json, pass the folder of the images."
        )
    form = Submission(requests, config, arguments.sample, arguments.probabilities)
    outputs.check([arguments.csv], "holds no predictions")

    def stop(error: Exception) -> None:
        raise error

    found = predictor.outputs(with_progress(requests.paths), stop)
    with outputs.table(arguments.csv, form.header, for_programs=True) as add:
        for name, (_, row) in zip(form.ids, found, strict=True):
            add(form.row(name, row))
    asked = f", as {form.sample.name} asks" if form.sample else ""
    say(f"{arguments.csv} has {form.meaning} for {len(form.ids):,} rows{asked}.")


def open_named(name: str, words: list[str] | None, multi_label: bool = False) -> Any:
    if words is not None:
        return zero_shot(name, words, multi_label=multi_label)
    return training.open_model(name)
