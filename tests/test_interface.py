"""Programs that follow the manual keep working: tests/interface.txt lists what it shows.

A line there changes only with an upgrade step in the changelog. `python -m tests.test_interface`
adds the new ones. A method or an attribute that the manual does not name may change freely.
"""

import argparse
import functools
import inspect
import re

import keras
import pytest

import keras_vit
from _keras_vit_launcher.arguments import parser
from keras_vit.checkpoints.presets import PRESETS
from keras_vit.data.augmentation.augmenter import NAMED
from tests.helpers import ROOT

pytestmark = pytest.mark.any_backend
RECORD = ROOT / "tests" / "interface.txt"
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").iterdir()]
MANUAL = "".join(x.read_text() for x in PAGES if x.is_file() and x.name != "development.md")
# Only `data.load` makes a split. The manual has these words, but as members of other classes.
INTERNAL = re.compile(
    r"keras_vit\.data\.(Split(\(|\.(examples|groups|images|read)\b)|Dataset(\.splits|\(_division))"
)


def public(module=keras_vit):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        else:
            yield f"{module.__name__}.{name}", value


def parameters(name, function):
    """A line for each, so that an optional one can be added without changing any."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name not in ("self", "cls"):
            where = f"#{place} " if p.kind == p.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({where}{p.replace(annotation=p.empty)})"


def is_shown(name, member):
    """Whether a manual has had this method or attribute in code, and not just as a word."""
    if f"{name}.{member}" in recorded():
        return True
    return not member.startswith("_") and re.search(rf"[.`]{member}\b", MANUAL)


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("keras_vit")]
    inherited = {key for base in kind.__mro__ if base not in own for key in vars(base)}
    yield from parameters(name, kind.__init__)
    attributes = (key for base in own for key in inspect.get_annotations(base))
    yield from (f"{name}.{key}" for key in attributes if is_shown(name, key))
    if issubclass(kind, keras.Layer) and "call" in vars(kind):
        yield from parameters(f"{name}.call", kind.call)
    for key in {key for base in own for key in vars(base)} - inherited:
        if is_shown(name, key):
            is_method = inspect.isroutine(value := getattr(kind, key))
            yield from parameters(f"{name}.{key}", value) if is_method else [f"{name}.{key}"]


def flags():
    [commands] = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, sub in commands.choices.items():
        for a in sub._actions:
            for name in set(a.option_strings or [a.metavar]) - {"-h", "--help"}:
                yield f"keras-vit {command} {name} nargs={a.nargs} default={a.default!r}"
                yield from (f"keras-vit {command} {name} {choice}" for choice in a.choices or ())


def recipes():
    """A run resumes only under the values that it began with."""
    usual = keras_vit.training.Recipe(epochs=1).to_dict()
    for name in keras_vit.training.list_recipes():
        for key, value in keras_vit.training.get_recipe(name).to_dict().items():
            if value != usual[key]:
                yield f"recipe {name} {key}={value}"


def interface():
    source = "".join(path.read_text() for path in (ROOT / "keras_vit").rglob("*.py"))
    saved = (name for name in keras.saving.get_custom_objects() if name.startswith("keras_vit>"))
    lines = {*flags(), *recipes(), *(f"saved class {name}" for name in saved)}
    lines |= {f"preset {name} {row.repository}" for name, row in PRESETS.items()}
    lines |= {f"augment {name}" for name in NAMED}
    lines |= {f"variable {name}" for name in re.findall(r"KERAS_VIT_[A-Z_]+", source)}
    for name, value in public():
        lines.update((members if inspect.isclass(value) else parameters)(name, value))
    return {line for line in lines if not INTERNAL.match(line)}


@functools.cache
def recorded():
    return set(RECORD.read_text().splitlines())


def test_nothing_public_is_removed_or_changed():
    assert sorted(recorded() - interface()) == []


def test_everything_public_is_recorded():
    assert sorted(interface() - recorded()) == []


def test_each_public_name_has_an_example_and_is_in_the_manual():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reference.md").read_text()))
    assert [name for name, _ in public() if name.split(".")[-1] not in listed] == []
    assert [name for name, value in public() if ">>>" not in (value.__doc__ or "")] == []


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | interface())))
