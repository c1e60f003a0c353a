"""The table that `predict` hands back for a table of images, as a sample submission asks."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.config import ModelConfig, output_names, some
from keras_vit.data import Requests, Sheet, names, read_sheet
from keras_vit.images import is_named_as_image
from keras_vit.inference import probabilities
from keras_vit.tasks import task_of

_SAMPLE = re.compile(
    r"(.*(sample|example).*(submi|solution|sub(?![a-z]))|.*submi.*(sample|example|format))"
    r".*\.[ct]sv(?P<packed>\.(zip|gz|7z))?"
)
_SEPARATORS = ("|", ";", ",", " ", "; ", ", ")


class Submission:
    """Decides the columns, and makes a model's outputs for an image into their cells.

    Attributes:
        header: The headings.
        ids: Each row's ID, as the sample or else the table spells it.
        meaning: What the other columns hold, in words.
        examples: The distinct predictions in the sample, which show what format it wants.
    """

    cells: Callable[[np.ndarray], list[Any]]

    def __init__(
        self, requests: Requests, config: ModelConfig, sample: str | None, wants_probs: bool
    ) -> None:
        self.config, self.activation = config, task_of(config).activation(config)
        self.names = output_names(config)
        is_one_logit = len(self.names) == 1 and not config.multi_label
        self.labels = ["0", "1"] if is_one_logit else self.names
        table = requests.sheet
        assert table.path is not None
        path = sample or _sample_beside(table.path)
        self.sample, self.examples = read_sheet(path) if path else None, set[str]()
        if self.sample is None:
            named = [i for i, heading in enumerate(table.header) if _key(heading) == "id"]
            column = named[0] if named else requests.column
            self.ids, self.id_position = table.column(column).tolist(), 0
            self.header = [table.header[column], *self._choose([], wants_probs)]
            return
        columns = [index for index, heading in enumerate(self.sample.header) if heading]
        id_column, self.ids = _shared_ids(self.sample, columns, requests)
        others, self.id_position = [x for x in columns if x != id_column], columns.index(id_column)
        self.examples = {cell for x in others for cell in self.sample.column(x)} - {""}
        self.header = self._choose([self.sample.header[x] for x in others], wants_probs)
        self.header.insert(self.id_position, self.sample.header[id_column])

    def row(self, name: str, outputs: np.ndarray) -> list[Any]:
        """Returns the cells for the image with that ID."""
        cells = self.cells(outputs)
        return [*cells[: self.id_position], name, *cells[self.id_position :]]

    def _choose(self, asked: list[str], wants_probs: bool) -> list[str]:
        """Sets `cells` and `meaning`, and returns the headings of the predictions."""
        outputs, is_regression = _outputs_named(asked, self.names), self.activation is None
        shows_labels = bool(self.examples) and self.examples <= set(self.names)
        # `outputs` are those to write as numbers, a column each. With none, the label is written.
        if not asked and (wants_probs or is_regression):
            asked, outputs = list(self.names), list(range(len(self.names)))
        elif len(asked) == 1 and is_regression:
            outputs = outputs or ([0] if len(self.names) == 1 else [])
        elif len(asked) == 1 and shows_labels and not wants_probs:
            outputs = []
        elif len(asked) == 1 and not outputs and (wants_probs or self._shows_probs()):
            outputs = self._positive()
        if outputs:
            if not wants_probs:
                self._refuse([x for x in self.examples if not _is_number(x)], "numbers")
            self.cells = lambda row: list(self._values(row)[outputs].astype("float32"))
            chosen = some([self.names[index] for index in outputs])
            self.meaning = f"the {'value' if is_regression else 'probability'} of {chosen}"
            return asked
        if self.sample and (asked[1:] or is_regression):
            raise ValueError(
                f"{self.sample.name} asks for the columns {some(asked, 8)}, but the model's are "
                f"{some(self.names, 8)}. Give them the same names, with `rename_classes` in "
                "`model.reconfigure`."
            )
        if self.config.multi_label:
            self.separator = self._separator()
            shown = {label for cell in self.examples for label in cell.split(self.separator)}
        else:
            shown = self.examples
        self._refuse(self._unknown(shown), f"the labels {some(self.labels)}")
        self.cells, self.meaning = self._labels, "the label"
        return asked or ["label"]

    def _refuse(self, unknown: list[str], written: str) -> None:
        if self.sample and unknown:
            raise ValueError(
                f"{self.sample.name} has labels such as {min(unknown)!r}, but the model would "
                f"write {written}. Give its classes the sample's names, with `rename_classes` in "
                "`model.reconfigure`. If the sample's labels are only placeholders, blank them "
                "in a copy, and pass that as --sample-submission."
            )

    def _unknown(self, shown: Iterable[str]) -> list[str]:
        """Returns those that are no label of the model's. pandas writes the class 3 as 3.0."""
        known = set(self.labels)
        return [x for x in shown if known.isdisjoint((x, re.sub(r"(?<=\d)\.0+$", "", x)))]

    def _separator(self) -> str:
        """Returns the separator that cuts the sample's cells into the fewest unknown labels."""

        def count_unknown(separator: str) -> int:
            return sum(len(self._unknown(cell.split(separator))) for cell in self.examples)

        usual = "|" if any(" " in name for name in self.names) else " "
        return min((usual, *_SEPARATORS), key=count_unknown)

    def _shows_probs(self) -> bool:
        """Whether the sample has a number such as 0.5 or, where one would do, 0.0."""
        form = r"[01]?[.,]\d+(e-\d+)?" if len(self.names) < 3 else r"0?[.,]\d*[1-9]\d*(e-\d+)?"
        return any(re.fullmatch(form, cell) for cell in self.examples - set(self.names))

    def _positive(self) -> list[int]:
        """Returns the output of a binary classifier's positive class."""
        pair = [names.loose(name) for name in self.names]
        if len(pair) == 1 or sorted(pair) in (["0", "1"], ["false", "true"], ["no", "yes"]):
            return [pair.index(max(pair))]
        raise ValueError(
            f"The sample asks for one probability, but the classes are {some(self.names)}. Name "
            "its column after the class that is meant."
        )

    def _values(self, row: np.ndarray) -> np.ndarray:
        return row if self.activation is None else probabilities(row, self.activation)

    def _labels(self, row: np.ndarray) -> list[Any]:
        if self.config.multi_label:
            return [self.separator.join(self.labels[index] for index in np.flatnonzero(row > 0))]
        label = row.argmax() if len(row) > 1 else row[0] > 0  # A lone logit is that of class 1.
        return [self.labels[int(label)]]


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _shared_ids(sample: Sheet, columns: list[int], requests: Requests) -> tuple[int, list[str]]:
    """Returns the sample's column of IDs, and each of the table's rows as that column names it."""
    table = requests.sheet

    def rank(pair: tuple[int, int]) -> tuple[bool, bool]:
        """A column of row numbers may hold the same values as the IDs, in another order."""
        theirs, ours = pair
        return _key(sample.header[theirs]) != _key(table.header[ours]), ours != requests.column

    pairs = itertools.product(columns, [i for i, heading in enumerate(table.header) if heading])
    ranked = sorted(pairs, key=rank)
    for normalise in (str, _without_extension):
        for theirs, ours in ranked:
            known = {normalise(name): name for name in sample.column(theirs)}
            ids = list(map(normalise, table.column(ours)))
            is_constant = len(known) == 1 < len(ids)
            if known.keys() == set(ids) and not is_constant:
                return theirs, [known[name] for name in ids]
    raise ValueError(
        f"No column of {sample.name} has the same IDs as one of {table.name}. Pass the right "
        "sample as --sample-submission."
    )


def _without_extension(name: str) -> str:
    return Path(name).stem if is_named_as_image(name) else name


def _sample_beside(table: Path) -> Path | None:
    matches = {Path(x): _SAMPLE.fullmatch(x.name.lower()) for x in names.entries(table.parent)}
    found = [path for path, match in matches.items() if match and not match["packed"]]
    if not found and (packed := [path for path, match in matches.items() if match]):
        raise ValueError(f"Unpack {packed[0]} first, since it says what a submission holds.")
    if table.name in (path.name for path in found):
        return table
    if found[1:]:
        raise ValueError(
            f"There are several samples: {some([x.name for x in found])}. Pass one as "
            "--sample-submission."
        )
    return found[0] if found else None


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", names.loose(name))


def _outputs_named(headings: list[str], class_names: list[str]) -> list[int]:
    """Returns the output that each heading names, if all do. Class_3 may stand for the class 3."""
    for normalise in (
        str,
        _key,
        lambda name: re.sub(r"^(class|label|target|prob|c|p)(?=\d+$)", "", _key(name)),
    ):
        places = {normalise(name): index for index, name in enumerate(class_names)}
        if len(places) == len(class_names) and all(normalise(x) in places for x in headings):
            return [places[normalise(heading)] for heading in headings]
    return []
