"""The command `predict`, for images and for a table of images such as a test.csv."""

import contextlib
import sys
from argparse import Namespace
from typing import Any

from keras_vit import data as datasets
from keras_vit import outputs, training
from keras_vit.cli import predictors
from keras_vit.cli.submission import Submission
from keras_vit.config import checks, counted, say, warn
from keras_vit.inference import with_progress
from keras_vit.models import guards, zero_shot
from keras_vit.tasks import task_of


class ReportedError(Exception):
    """Ends a command with status 1, after it has already printed its errors."""


def predict(arguments: Namespace) -> None:
    """Print a model's predictions for images, and for the images in folders."""
    checks.integer("--top-k", arguments.top_k)
    non_images: list[str] = []
    count = errors = 0
    requests = _requests(arguments)
    with contextlib.redirect_stdout(sys.stderr):
        model = open_named(arguments.model, arguments.classes)
        guards.check_head(model)

    def report_error(error: Exception) -> None:
        nonlocal errors
        errors += 1
        print(f"keras-vit: error: {error}", file=sys.stderr)

    paths = predictors.image_paths(arguments.images, non_images, report_error)
    predictor = predictors.BY_METHOD[task_of(model.config).method](model, arguments)
    if requests:
        _write_submission(requests, predictor, arguments)
        return
    table = predictors.csv_writer(arguments.csv, predictor.columns()) if arguments.csv else None
    with table or contextlib.nullcontext() as write:
        for image, prediction in predictor.each(paths, report_error):
            count += 1
            if write:
                write(image, prediction)
            is_in_files = write or (arguments.output and not predictor.prints_beside_output)
            if arguments.json or not is_in_files:
                formatter = predictors.as_json if arguments.json else predictors.as_text
                print(formatter(image, prediction), flush=True)
        if non_images:
            warn(
                f"Skipped {counted(len(non_images), 'file')} of other kinds than images, such as "
                f"{non_images[0]}."
            )
        if not count:  # Raised here, it leaves an earlier file of predictions as it is.
            if errors:
                raise ReportedError
            raise ValueError(f"There are no images in {', '.join(arguments.images)}.")
    images = counted(count, "image")
    if arguments.csv and not arguments.json:
        print(f"The predictions for {images} are in {arguments.csv}")
    if arguments.output and not arguments.json:
        print(f"The {predictor.written} of {images} are in {arguments.output}")
    if errors:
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
    if tables and len(arguments.images) > 1:
        raise ValueError(
            "Pass a table alone. If its images are elsewhere, name their folder with --images."
        )
    if not tables:
        return None
    return datasets.read_requests(tables[0], arguments.image_folder, arguments.file_column)


def _write_submission(
    requests: datasets.Requests, predictor: predictors.Predictor, arguments: Namespace
) -> None:
    """Writes a row for every image of the table, or nothing: a partial submission is useless."""
    config = predictor.model.config
    if task_of(config).is_dense or not arguments.csv or arguments.json:
        raise ValueError(
            "A table gets classes or numbers, which go into a table: add --csv FILE. For "
            "masks, boxes or --json, pass the folder of the images."
        )
    submission = Submission(requests, config, arguments.sample, arguments.probabilities)
    outputs.check([arguments.csv], "holds no predictions")

    def stop(error: Exception) -> None:
        raise error

    rows = predictor.outputs(with_progress(requests.paths), stop)
    with outputs.table(arguments.csv, submission.header, for_programs=True) as add:
        for name, (_, row) in zip(submission.ids, rows, strict=True):
            add(submission.row(name, row[: config.num_classes]))
    suffix = f", as {submission.sample.name} asks" if submission.sample else ""
    say(
        f"{arguments.csv} has {submission.meaning} for "
        f"{counted(len(submission.ids), 'row')}{suffix}."
    )


def open_named(name: str, class_names: list[str] | None, multi_label: bool = False) -> Any:
    """Opens a model, or with `class_names` a zero-shot classifier."""
    if class_names is not None:
        return zero_shot(name, class_names, multi_label=multi_label)
    return training.open_model(name)
