"""Opens whatever a user may name as a model that answers."""

import os
from typing import Any

from keras_vit import checkpoints, export
from keras_vit.models import Ensemble, ImageModel, is_run_of_folds


def open_model(name: str | os.PathLike[str]) -> Any:
    """Opens a preset, a checkpoint, a run, a run of folds or an export."""
    checkpoints.check_unambiguous(name)
    if is_run_of_folds(name):
        return Ensemble.from_folds(name)
    return export.load(name) if export.is_export(name) else ImageModel.from_preset(name)
