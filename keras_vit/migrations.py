"""How files that earlier releases stored differ from today's.

Each function takes a stored record, and returns it as today's code would have written it or says
how it is to be read. Format 1 is that of releases 0.1.0 and 0.2.0. A run of 0.1.0 is known by
its settings' lack of "pictures".

A default that changes needs nothing here for runs of format 2, which store their plan.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keras_vit import outputs
from keras_vit.config import versions

Record = Mapping[str, Any]
_RESIZING = ("interpolation", "crop_fraction", "stretch_before_crop")
_CHANGED_DEFAULTS = {
    "preset": ("vit_b16", "dinov2_s14"),
    "probe_first": (False, True),
    "curriculum_fraction": (0.5, 0.6),
    "epochs": (2, 3),  # Of the trial on the sample.
}

# Models and exports


def model_config(saved: Record) -> dict[str, Any]:
    """Returns a saved model's config, which keeps the rules of its own format."""
    config = versions.current(saved, "The saved model")
    if saved.get("format_version") == 1:
        config["pixel_range"] = versions.FULL_16_BITS
    return config


def with_prefix_count(config: Record) -> dict[str, Any]:
    """Returns a layer's saved config. Format 1 may have `class_token` for `num_prefix_tokens`."""
    names = {"class_token": "num_prefix_tokens"}
    return {names.get(key, key): value for key, value in config.items()}


def with_pixel_range(record: Record) -> dict[str, Any]:
    """Returns the model's settings from a run or an export. Format 1 read all 16 bits."""
    return {"pixel_range": versions.FULL_16_BITS, **record}


def former_classes(accuracy: type) -> dict[str, type]:
    """In format 1, a model that a callback saved during a run gives its accuracy another name."""
    return {"WithoutFiller": accuracy}


def export_task(description: Record, num_classes: int) -> str:
    """Returns an export's task, which release 0.1.0 told only by the activation."""
    is_multi_label = description["output"]["activation"] == "sigmoid" and num_classes > 1
    return description.get("task", "multi_label" if is_multi_label else "classification")


def has_old_merging(description: Record) -> bool:
    """Whether an export merges tokens as 0.1.0 did, which OpenVINO gets wrong in a batch."""
    return bool(description["merge_tokens"]) and "task" not in description


# Runs


def run_settings(saved: Record, pictures: Record, float_range: Any) -> dict[str, Any]:
    """Returns a run's settings. What its release did not record is assumed unchanged."""
    model = {"float_range": float_range} | with_pixel_range(saved["model"])
    return {"pictures": pictures, **saved, "model": model}


def has_no_plan(saved: Record) -> bool:
    """Whether these are the settings of a run of format 1."""
    return bool(saved) and "plan" not in saved


def recipe_fields(monitor: str) -> dict[str, Any]:
    """A run of format 1 kept its best epoch even by default, and was not calibrated."""
    return {"monitor": monitor, "calibrate": False}


def former_defaults(recipe: Record, saved: Record) -> dict[str, Any]:
    """Returns what a run of format 1 had in the fields of a recipe whose defaults have changed."""
    had_dinov2 = saved["model"].get("source") == "dinov2_s14"
    stored = saved["recipe"] | {"probe_first": False, "preset": None if had_dinov2 else "vit_b16"}
    return {
        name: former
        for name, (former, current) in _CHANGED_DEFAULTS.items()
        if (stored.get(name), recipe[name]) == (former, current)
    }


def run_metrics(saved: Record) -> dict[str, Any]:
    """Returns a run's metrics. In format 1, validation images always chose the epoch."""
    if "epoch_chosen_by" in saved or "validation_loss" not in saved:
        return dict(saved)
    return {**saved, "epoch_chosen_by": "score"}


def input_rules(saved: Record, has_floats: bool) -> dict[str, Any] | None:
    """Returns how a run of format 1 read its images, or `None` for a later run.

    That format kept a checkpoint's crop, and read all 16 bits and any floats.
    """
    model = saved.get("model")
    if not isinstance(model, dict) or "pixel_range" in model:
        return None
    rules = with_pixel_range({name: model[name] for name in _RESIZING if name in model})
    return rules | ({"float_range": (0, 255)} if has_floats else {})


def default_rates(saved: Record, usual_rates: Record) -> dict[str, Any]:
    """Returns the learning-rate settings that a run took from its checkpoint's defaults."""
    recipe = saved.get("recipe", {})
    # Where a record does not say which were defaults, every checkpoint had the usual ones.
    assumed = [name for name, rate in usual_rates.items() if recipe.get(name) == rate]
    return {name: recipe[name] for name in saved.get("default_rates", assumed)}


def class_order(saved: Record, names: list[str]) -> list[str]:
    """Returns the order of a run's classes. Release 0.1.0 sorted numbered folders as text."""
    saved_names = saved.get("model", {}).get("class_names")
    return saved_names if "pictures" not in saved and saved_names == sorted(names) else names


def hide_inner_runs(folder: Path) -> None:
    """Release 0.1.0 kept the folders of a probe and a sweep beside the run's own files."""
    run_files = {".lock", ".partial", "checkpoint.npz", "model.keras", "history.json"}
    for former in (folder / "probe", *folder.glob("sweep_*")):
        hidden = folder / outputs.OWN / former.name
        is_run = (former / "checkpoint.npz").is_file() and set(os.listdir(former)) <= run_files
        if is_run and not hidden.exists():
            former.rename(hidden)
