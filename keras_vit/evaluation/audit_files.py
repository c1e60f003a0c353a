"""An audit's tables, and its page of pictures."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_vit import outputs
from keras_vit.data import Dataset, image_sources
from keras_vit.html import Document
from keras_vit.images import as_pixels

NAMES = _SUSPECTS, _DUPLICATES, _PAGE = "suspects.csv", "duplicates.csv", "audit.html"
_SHOWN_SUSPECTS, _SHOWN_GROUPS, _SHOWN_COPIES = 100, 50, 6
_FLAGS = {
    "exact": "exact copies",
    "crosses_splits": "in several splits",
    "labels_differ": "labels differ",
}

Rows = list[dict[str, Any]]


def write(folder: Path, dataset: Dataset, summary: str, suspects: Rows, groups: Rows) -> None:
    """Writes the three files."""
    with outputs.table(
        folder / _SUSPECTS, ("image", "split", "label", "suggested", "score")
    ) as add:
        for suspect in suspects:
            add(suspect.values())
    with outputs.table(folder / _DUPLICATES, ("group", "image", "split", "label", *_FLAGS)) as add:
        for number, group in enumerate(groups, 1):
            for member in zip(group["images"], group["splits"], group["labels"], strict=True):
                add([number, *member, *(group[flag] for flag in _FLAGS)])
    outputs.write_text(folder / _PAGE, str(_page(dataset, summary, suspects, groups)))


def _page(dataset: Dataset, summary: str, suspects: Rows, groups: Rows) -> Document:
    page = Document(f"An audit of {dataset.name}")
    page.text(summary)
    page.heading("Labels to check")
    if shown := suspects[:_SHOWN_SUSPECTS]:
        page.text(
            f"These are the first {len(shown)} of {_SUSPECTS}, the likeliest to be wrong first. "
            "Each suggestion is a model's, and a hard image may well have the right label."
        )
        page.gallery(
            (
                _pixels(dataset, x["image"]),
                [
                    f"labelled {x['label'] or 'none'}",
                    f"perhaps {x['suggested'] or 'none'}",
                    _short(x["image"]),
                ],
            )
            for x in shown
        )
    else:
        page.text("Only classes and numbers can be checked, and only against other images.")
    page.heading("Copies")
    page.text("Crops and mirror images are not looked for.")
    if not groups:
        page.text("No exact, resized or re-encoded copy was found.")
    elif len(groups) > _SHOWN_GROUPS:
        page.text(f"These are the first {_SHOWN_GROUPS} groups of {_DUPLICATES}.")
    for number, group in enumerate(groups[:_SHOWN_GROUPS], 1):
        facts = [
            f"{len(group['images']):,} images",
            *(text for flag, text in _FLAGS.items() if group[flag]),
        ]
        page.text(f"Group {number}: {', '.join(facts)}")
        members = list(zip(group["images"], group["splits"], group["labels"], strict=True))
        page.gallery(
            (_pixels(dataset, image), [f"{label} ({split})" if label else split, _short(image)])
            for image, split, label in members[:_SHOWN_COPIES]
        )
    return page


def _pixels(dataset: Dataset, image: str) -> np.ndarray:
    if Path(image).is_absolute():
        return as_pixels(image, check=False, least=256)
    split, index = image.split("/")
    [source] = image_sources(getattr(dataset, split).subset([int(index)]))
    return as_pixels(source)


def _short(image: str) -> str:
    return "/".join(Path(image).parts[-2:])
