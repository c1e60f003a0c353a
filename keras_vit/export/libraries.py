"""Imports the runtimes and the quantiser with their telemetry turned off."""

import importlib
import importlib.util
import os
import sys
from typing import Any


def has(name: str) -> bool:
    """Whether a package is installed."""
    return importlib.util.find_spec(name) is not None


def require(name: str, extra: str = "export") -> None:
    """Refuses to go on without a package."""
    if not has(name):
        raise ImportError(
            f"This needs {name}. Install this package with its `{extra}` extra: "
            f'`pip install ".[{extra}]"` in its folder.'
        )


def load(name: str) -> Any:
    """Imports a module. OpenVINO and NNCF send nothing if `openvino_telemetry` fails to import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    telemetry = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        module = importlib.import_module(name)
    finally:
        del sys.modules["openvino_telemetry"]
        if telemetry is not None:
            sys.modules["openvino_telemetry"] = telemetry
    if name == "onnxruntime":  # It may have been imported before.
        module.disable_telemetry_events()
    return module
