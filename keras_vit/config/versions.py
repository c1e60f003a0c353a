"""The version of what is saved: models' configs, run folders and exports' descriptions."""

from collections.abc import Mapping
from typing import Any

import keras

FORMAT_VERSION = 2
FULL_16_BITS = (0.0, 65535.0)  # The `pixel_range` of every model in format 1.

# Keras looks a saved class up by this name first, so the module that a file records may move.
register = keras.saving.register_keras_serializable(package="keras_vit")


def stamped(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record as it is saved."""
    return {"format_version": FORMAT_VERSION, **record}


def current(saved: Mapping[str, Any], subject: object) -> dict[str, Any]:
    """Returns a saved record without its version, or refuses one from a later release."""
    record = dict(saved)
    version = record.pop("format_version", 1)  # A config that was written by hand has none.
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"{subject} has format version {version!r}, and this keras_vit reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_vit to open it."
        )
    return record
