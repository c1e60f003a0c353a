"""Writes a report's files."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit import outputs
from keras_vit.plotting import Figure

Row = dict[str, Any]
_MOST_COLUMNS = 16_000  # A spreadsheet holds few more.


def write_report(
    report: object,
    names: tuple[str, ...],
    output: str | os.PathLike[str],
    plots: Mapping[str, Callable[[], Figure]],
    rows: Iterable[Row],
) -> None:
    """Writes these attributes of a report as `evaluation.json`, its rows, and its plots."""
    folder = Path(output)
    outputs.check(folder / name for name in ("evaluation.json", "predictions.csv", *plots))
    for name, plot in plots.items():
        outputs.write(folder / name, plot().savefig)
    write_rows(folder / "predictions.csv", rows)
    outputs.write_json(folder / "evaluation.json", {name: getattr(report, name) for name in names})


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Writes a table whose headings are the first row's keys."""
    first = next(remaining := iter(rows))
    with outputs.table(path, list(first)) as add:
        for row in itertools.chain([first], remaining):
            add(row.values())


def with_images(rows: Iterable[Row], files: Sequence[str] | None) -> Iterator[Row]:
    """Starts each row with its image's file, or else with its index."""
    return ({"image": files[i] if files else i} | row for i, row in enumerate(rows))


def probability_cells(names: Sequence[str], probabilities: np.ndarray | None, index: int) -> Row:
    """Returns a cell for each class, with all the digits that a log loss would need."""
    if probabilities is None or len(names) > _MOST_COLUMNS:
        return {}
    cells: Row = {}
    for label, (name, chance) in enumerate(
        zip(names, probabilities[index].astype("float32"), strict=True)
    ):
        is_taken = name in cells or name in ("image", "fold", "label", "prediction", "probability")
        cells[f"{name} ({label})" if is_taken else name] = chance
    return cells


def name_of(files: Sequence[str] | None, index: int) -> str:
    """Names an image in a caption, by its folder and its file."""
    return "/".join(Path(files[index]).parts[-2:]) if files else f"image {index}"


def title_of(measure: str) -> str:
    """Spells a measure's name for a reader."""
    spelled = {"auc": "AUC", "f1": "F1", "iou": "IoU", "mae": "MAE", "rmse": "RMSE", "r2": "R²"}
    title = " ".join(spelled.get(word, word) for word in measure.split("_"))
    return title[0].upper() + title[1:]
