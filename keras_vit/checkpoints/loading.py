"""Recognises what `from_preset` was given, and hands it to the right reader."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_vit.checkpoints import presets
from keras_vit.checkpoints.adaptation import adapt, is_head_new
from keras_vit.checkpoints.checkpoint import Checkpoint, Outline
from keras_vit.checkpoints.formats import google, heads, timm, transformers
from keras_vit.checkpoints.formats.rules import Foreign
from keras_vit.checkpoints.tensors import Files, Folder, read_json, refuse_pickle
from keras_vit.config import ModelConfig, ViTConfig, checks, warn

Source = str | os.PathLike[str]
WRITERS = {"transformers": transformers.write, "timm": timm.write}
Outliner = Callable[[ModelConfig], Mapping[str, Outline]]


def _local_path(preset: Source) -> Path | None:
    if not isinstance(preset, str | os.PathLike):
        raise TypeError(
            f"`preset` must be a name, an hf:// address or a path. Received {preset!r}."
        )
    if isinstance(preset, str) and (preset in presets.PRESETS or preset.startswith("hf://")):
        return None
    return Path(preset).expanduser()


def keras_file(preset: Source) -> Path | None:
    """Returns the Keras file that `preset` names, itself or as a run folder, if it does."""
    path = _local_path(preset)
    if path and path.is_dir() and not (path / "config.json").exists():
        path = path / "model.keras"
    return path if path and path.suffix in (".keras", ".h5", ".hdf5") and path.is_file() else None


def _but_names(overrides: dict[str, Any]) -> dict[str, Any]:
    """A preset's class names are known only once its files are read."""
    return {k: v for k, v in overrides.items() if k not in ("keep_classes", "rename_classes")}


def wrong_family(preset: object, config_class: type[ModelConfig]) -> ValueError:
    """Returns the error for a checkpoint that another model class loads."""
    family = config_class.__name__.removesuffix("Config")
    return ValueError(f"{preset} is a {family}. Load it with `keras_vit.{family}.from_preset`.")


def read(
    preset: Source,
    load_weights: bool,
    overrides: dict[str, Any],
    family: type[ModelConfig],
    outline: Outliner,
) -> Checkpoint:
    """Returns a foreign checkpoint or a preset, adapted to the overrides.

    `outline` says which weights an architecture has. Every tensor is held against that.
    """
    path, name = _local_path(preset), str(preset)
    if path is not None:
        foreign = _read_path(path, name, load_weights, overrides.get("image_size"))
        checkpoint = _translated(foreign, outline)
        name = path.resolve().name  # A saved model should not give away its author's folders.
    elif name in presets.PRESETS:
        row = presets.PRESETS[name]
        checkpoint = Checkpoint(row.config(), None)
        if not isinstance(checkpoint.config, family):
            raise wrong_family(name, type(checkpoint.config))
        if load_weights:
            if row.address is None:
                raise ValueError(
                    f"{name} has no public weights that this package reads. Pass "
                    "`load_weights=False` to build it with random ones."
                )
            adapt(
                dataclasses.replace(checkpoint, weights={}), _but_names(overrides)
            )  # Before the download.
            checkpoint = _translated(_read_files(_repository(row.address), load_weights), outline)
    else:
        checkpoint = _translated(_read_files(_repository(name), load_weights), outline)
        name = name.rstrip("/")
    origin = {"source": name} if load_weights else {"source": None, "family": None}
    config = checkpoint.config.replace(**origin)
    loses_its_task = "task" in checkpoint.defaults and "task" not in overrides
    if loses_its_task and not is_head_new(config, overrides):  # See `heads.defaults_for`.
        warn(
            f'{preset} was trained to predict numbers. Open it with `task="regression"` for '
            "`estimate`. As it is, `classify` would turn them into probabilities that mean nothing."
        )
    return adapt(dataclasses.replace(checkpoint, config=config), overrides)


def files_of(preset: Source) -> Files | None:
    """Returns the folder or the repository that `preset` names, if it names one."""
    path = _local_path(preset)
    if path is not None and not path.exists():
        raise _not_found(path, str(preset))
    if path is not None:
        return Folder(path) if path.is_dir() else None
    address = presets.PRESETS[str(preset)].address if preset in presets.PRESETS else str(preset)
    return _repository(address) if address else None


def _translated(foreign: Foreign, outline: Outliner) -> Checkpoint:
    source, config, tensors = foreign.source, foreign.config, foreign.tensors
    if tensors is None:
        return Checkpoint(config, None, defaults=foreign.defaults)
    # A config may claim more blocks than could be outlined in hours. A missing one shows anyway.
    if isinstance(config, ViTConfig):
        wanted = outline(config.replace(num_layers=min(config.num_layers, len(tensors) + 1)))
    else:
        wanted = outline(config.replace(depths=[min(n, len(tensors) + 1) for n in config.depths]))
    wanted = {name: weight for name, weight in wanted.items() if name not in heads.UNITS}
    weights = foreign.format.read(source, config, tensors, wanted)
    roles = {name: weight.role for name, weight in wanted.items()}
    return Checkpoint(config, weights, roles, foreign.defaults)


def _repository(address: str) -> Files:
    from keras_vit.checkpoints.hub import Repository  # Its HTTP client is slow to import.

    return Repository(address)


def _not_found(path: Path, name: str) -> Exception:
    if path.suffix in (".keras", ".npz", ".safetensors") or path.is_absolute():
        return FileNotFoundError(f"There is no file or folder at {path}.")
    hint = checks.suggestion(name.replace("-", "_").replace("/", ""), presets.PRESETS)
    if name.count("/") == 1 and not name.startswith("."):
        hint = f" For a hub repository, write 'hf://{name}'.{hint}"
    return ValueError(
        f"Unknown preset {name!r}, and no file or folder has that name.{hint} "
        "`keras_vit.list_presets()` and `keras-vit presets` list them all."
    )


def _read_path(path: Path, name: str, load_weights: bool, image_size: Any) -> Foreign:
    if not name or not path.exists():
        raise _not_found(path, name)
    if path.is_dir():
        return _read_files(Folder(path), load_weights)
    if path.suffix == ".npz":
        return google.read(path, load_weights, image_size)
    if path.name in ("model.safetensors", "config.json"):
        return _read_files(Folder(path.parent), load_weights)
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle"):
        raise refuse_pickle(path)
    raise ValueError(
        f"{path} is not a checkpoint. Pass a .keras file, an .npz file, or a folder with "
        "config.json and model.safetensors."
    )


def _read_files(files: Files, load_weights: bool) -> Foreign:
    path = files.find("config.json")
    if path is None:
        raise FileNotFoundError(
            f"{files.name} is not a checkpoint: it has neither a config.json nor a model.keras."
        )
    settings = read_json(path)
    if "architecture" not in settings and "model_type" not in settings:
        raise ValueError(
            f"The config.json of {files.name} has neither transformers' `model_type` nor "
            "timm's `architecture`."
        )
    reader = timm if "architecture" in settings else transformers
    try:
        foreign = reader.read(files, settings, load_weights)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"A setting of {files.name} has the wrong type: {error}") from error
    defaults = {**foreign.defaults, **heads.defaults_for(foreign.config, settings)}
    return dataclasses.replace(foreign, defaults=defaults)
