"""The rules of the layout that import-linter cannot see. Its own are in imports.toml."""

import ast
import re

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.any_backend
FILES = sorted((ROOT / "keras_vit").rglob("*.py"))


def test_only_backend_and_export_ask_which_backend_this_is():
    asking = {path.parent.name for path in FILES if "config.backend()" in path.read_text()}
    assert asking == {"backend", "export"}


def test_no_module_uses_anothers_private_names():
    uses = []
    for path in FILES:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
        defined |= {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                uses += [(path.name, a.name) for a in node.names if re.match("_[^_]", a.name)]
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                is_inherited = ast.unparse(node.value) in ("self", "cls", "super()")
                if not is_inherited and node.attr not in defined:
                    uses.append((path.name, node.attr))
    # These are not ours: a named tuple's methods, and PyTorch's oneDNN kernels.
    uses = [use for use in uses if use[1] not in ("_asdict", "_replace")]
    assert [use for use in uses if use[0] != "torch_cpu.py"] == []
