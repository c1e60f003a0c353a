"""Data sets with tables, written in a line or two."""

from keras_vit import data
from tests.files import described, put


def table(heading, *cells):
    """Returns a.csv, with a row for each of the images 1, 2 and so on."""
    return {"a.csv": "\n".join([f"id,{heading}", *(f"{n},{x}" for n, x in enumerate(cells, 1))])}


def load(root, tables=None, source="", **options):
    for name, text in (tables or {}).items():
        put(root, name, content=text.encode())
    return data.load(root / source, validation_fraction=0, **options)


def found(root, *arguments, **options):
    return described(load(root, *arguments, **options), root)
