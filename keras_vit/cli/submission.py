"""The table that `predict` hands back for a table of images, as a sample submission asks."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.config import ModelConfig, some, task_of
from keras_vit.data import Requests, names, read_sheet
from keras_vit.inference import probabilities

_SAMPLE = re.compile(r".*(sample|example).*submi.*\.csv|.*submi.*(sample|example|format).*\.csv")


class Submission:
    """Decides the columns, and makes a model's outputs for an image into their cells.

    Attributes:
        header: The headings, of which the first is that of the IDs.
        ids: Each row's ID, exactly as the table has it.
        meaning: What the other columns hold, in words.
    """

    cells: Callable[[np.ndarray], list[Any]]

    def __init__(
        self, requests: Requests, config: ModelConfig, sample: str | None, wants_chances: bool
    ) -> None:
        self.config, self.activation = config, task_of(config).activation(config)
        self.names = list(config.class_names or map(str, range(config.num_classes)))
        table = requests.sheet
        assert table.path is not None
        path = sample or _sample_beside(table.path)
        self.sample = read_sheet(path) if path else None

        asked = [heading for heading in self.sample.header if heading] if self.sample else []
        first = asked[0] if asked else table.header[requests.column]
        own = [i for i, heading in enumerate(table.header) if _key(heading) == _key(first)]
        self.ids = table.column(own[0] if own else requests.column)
        if self.sample:
            self._check_ids(table.name)
        self.header = [first, *self._choose(asked[1:], wants_chances)]

    def _check_ids(self, table: str) -> None:
        assert self.sample is not None
        if odd := sorted(set(self.sample.column(0)) ^ set(self.ids)):
            raise ValueError(
                f"{self.sample.name} and {table} differ in their IDs, such as {some(odd)}. Pass "
                "the right sample as --sample."
            )

    def _choose(self, asked: list[str], wants_chances: bool) -> list[str]:
        """Sets `cells` and `meaning`, and returns the headings of the answers."""
        outputs = _outputs_named(asked, self.names)
        is_numbers = self.activation is None
        if not asked and (wants_chances or is_numbers):
            asked, outputs = self.names, list(range(len(self.names)))
        elif len(asked) == 1 and not outputs:
            if is_numbers:
                outputs = [0] if len(self.names) == 1 else []
            elif wants_chances or self._shows_chances():
                outputs = self._positive()
        if outputs:
            self.cells = lambda row: list(self._values(row)[outputs].astype("float32"))
            chosen = some([self.names[index] for index in outputs])
            self.meaning = f"the {'value' if is_numbers else 'probability'} of {chosen}"
            return asked
        if asked[1:] or is_numbers:
            assert self.sample is not None
            raise ValueError(
                f"{self.sample.name} asks for the columns {some(asked, 8)}, but the model's are "
                f"{some(self.names, 8)}. Give them the same names, with `rename_classes` in "
                "`model.reconfigure`."
            )
        self.cells, self.meaning = self._labels, "the label"
        return asked or ["label"]

    def _examples(self) -> list[str]:
        return self.sample.column(1) if self.sample and self.sample.header[1:] else []

    def _shows_chances(self) -> bool:
        """Whether the sample has a number such as 0.5, which is no class."""
        others = set(self._examples()) - set(self.names)
        return any(re.fullmatch(r"0?[.,]\d*[1-9]\d*(e-\d+)?", cell) for cell in others)

    def _positive(self) -> list[int]:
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
            shown = "".join(self._examples())
            usual = "|" if any(" " in name for name in self.names) else " "
            separator = next((x for x in "|;," if x in shown), usual)
            return [separator.join(self.names[index] for index in np.flatnonzero(row > 0))]
        return [self.names[int(row.argmax())] if len(row) > 1 else int(row[0] > 0)]


def _sample_beside(table: Path) -> Path | None:
    found = [Path(x) for x in names.entries(table.parent) if _SAMPLE.fullmatch(x.name.lower())]
    if table.name in (path.name for path in found):
        return table
    if found[1:]:
        raise ValueError(
            f"There are several samples: {some([x.name for x in found])}. Pass one as --sample."
        )
    return found[0] if found else None


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", names.loose(name))


def _outputs_named(headings: list[str], class_names: list[str]) -> list[int]:
    """Returns the output that each heading names, if all do. Class_3 may stand for the class 3."""
    for spelled in (
        str,
        _key,
        lambda name: re.sub(r"^(class|label|target|prob|c|p)(?=\d+$)", "", _key(name)),
    ):
        places = {spelled(name): index for index, name in enumerate(class_names)}
        if len(places) == len(class_names) and all(spelled(x) in places for x in headings):
            return [places[spelled(heading)] for heading in headings]
    return []
