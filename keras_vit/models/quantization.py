"""Keras's `quantize`, remembered so that a saved model can be built again in the same form."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import keras


def record(mode: Any, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns a call of `quantize` as JSON values, or refuses one that could not be repeated."""
    if callable(options.get("filters")):
        raise ValueError("A function cannot be saved. Give `filters` as regular expressions.")
    if getattr(config, "mode", mode) not in ("int8", "int4"):
        raise ValueError(f'`mode` must be "int8" or "int4". Received {mode or config!r}.')
    call = {"mode": mode, "config": config, "filters": options.get("filters")}
    return keras.saving.serialize_keras_object({k: v for k, v in call.items() if v is not None})


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keras warns of each of a hundred layers that has no kernel, and then lists them all."""
    was_on = keras.config.is_interactive_logging_enabled()
    keras.config.disable_interactive_logging()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    finally:
        if was_on:
            keras.config.enable_interactive_logging()
