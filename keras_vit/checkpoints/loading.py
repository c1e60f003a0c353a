"""Recognises what `from_preset` was given, and hands it to the right reader."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_vit.checkpoints import presets
from keras_vit.checkpoints.adaptation import adapt, is_head_new
from keras_vit.checkpoints.checkpoint import Checkpoint, Outline
from keras_vit.checkpoints.formats import google, heads, peft, timm, transformers
from keras_vit.checkpoints.formats.rules import Foreign
from keras_vit.checkpoints.tensors import (
    ADAPTER,
    PICKLES,
    SAFETENSORS,
    Files,
    Folder,
    read_json,
    refuse_pickle,
)
from keras_vit.config import ModelConfig, ViTConfig, checks, some, warn

Source = str | os.PathLike[str]
WRITERS = {"transformers": transformers.write, "timm": timm.write}
Outliner = Callable[[ModelConfig], Mapping[str, Outline]]


_MODEL_FILES = ("model.keras", "config.json", "folds.json", "saved_model.pb")


class PresetName(str):
    """A name that is known to mean the preset, even beside a folder of that name."""


def check_unambiguous(preset: object) -> None:
    """Refuses a preset's name that is also the name of a folder with the user's own model."""
    if not isinstance(preset, str) or isinstance(preset, PresetName):
        return
    if preset in presets.PRESETS and any(Path(preset, x).exists() for x in _MODEL_FILES):
        raise ValueError(
            f"{preset} is both a preset and a folder here that holds a model. For yours, write "
            f"./{preset}. For the preset, rename the folder or work from another."
        )


def _local_path(preset: Source) -> Path | None:
    if not isinstance(preset, str | os.PathLike):
        raise TypeError(
            f"`preset` must be a name, an hf:// address or a path. Received {preset!r}."
        )
    check_unambiguous(preset)
    if isinstance(preset, str) and (preset in presets.PRESETS or preset.startswith("hf://")):
        return None
    return Path(preset).expanduser()


def keras_file(preset: Source) -> Path | None:
    """Returns the Keras file that `preset` names, itself or as a run folder, if it does."""
    path = _local_path(preset)
    if path and path.is_dir() and not (path / "config.json").exists():
        path = path / "model.keras"
    return path if path and path.suffix in (".keras", ".h5", ".hdf5") and path.is_file() else None


def _without_class_options(overrides: dict[str, Any]) -> dict[str, Any]:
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

    `outline` says which weights an architecture has. Every tensor is checked against that.
    """
    path = _local_path(preset)
    name = str(preset)
    if path is not None:
        foreign = _read_path(path, name, load_weights, overrides)
        checkpoint = _translated(foreign, overrides, outline)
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
            # Validate the overrides first, because the download can take minutes.
            adapt(dataclasses.replace(checkpoint, weights={}), _without_class_options(overrides))
            foreign = _read_files(_repository(row.address), load_weights, overrides)
            checkpoint = _translated(foreign, overrides, outline)
    else:
        foreign = _read_files(_with_adapter(_repository(name)), load_weights, overrides)
        checkpoint = _translated(foreign, overrides, outline)
        name = name.rstrip("/")
    origin = {"source": name} if load_weights else {"source": None, "family": None}
    config = checkpoint.config.replace(**origin)
    return adapt(dataclasses.replace(checkpoint, config=config), overrides)


def files_of(preset: Source) -> Files | None:
    """Returns the folder or the repository that `preset` names, if it names one."""
    path = _local_path(preset)
    if path is not None and not path.exists():
        raise _not_found(path, str(preset))
    if path is not None:
        return _with_adapter(Folder(path)) if path.is_dir() else None
    if preset not in presets.PRESETS:
        return _with_adapter(_repository(str(preset)))
    address = presets.PRESETS[str(preset)].address
    return _repository(address) if address else None


def _with_adapter(files: Files) -> Files:
    """Returns the files as they are, or as an adapter and its base if they hold one."""
    files.find("config.json", optional=True)  # If the hub fails, the error should name this file.
    if (path := files.find(ADAPTER, optional=True)) is None:
        return files
    settings = read_json(path)
    peft.check(files.name, settings)
    return peft.Adapter(files, settings, _base_for(files, settings))


def _base_for(adapter: Files, settings: dict[str, Any]) -> Files:
    """Finds an adapter's base where transformers does: beside it on disk, or else by its name."""
    name = str(settings.get("base_model_name_or_path") or "")
    is_local = isinstance(adapter, Folder)
    is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if (is_local or not is_repository) and _has_weights(adapter):
        return adapter
    advice = (
        f"To merge the adapter, copy the base model's files beside it, or correct "
        f"`base_model_name_or_path` in its {ADAPTER}."
    )
    base: Files
    if is_local and name and Path(name).expanduser().is_dir():
        base = Folder(Path(name).expanduser())
    elif is_repository:
        revision = settings.get("revision")
        base = _repository(f"hf://{name}" + (f"@{revision}" if revision else ""))
    else:
        problem = f"its base model {name!r} is not there" if name else "it names no base model"
        raise FileNotFoundError(f"{adapter.name} is an adapter, and {problem}. {advice}")
    try:
        if base.find("config.json") is None:
            raise FileNotFoundError(f"{base.name} has no config.json.")
    except OSError as error:
        raise OSError(f"{adapter.name} is an adapter for {name}. {error} {advice}") from error
    if base.name != adapter.name and base.find(ADAPTER, optional=True):
        raise ValueError(f"The base of {adapter.name}, {name}, has an adapter too. {advice}")
    return base


def _has_weights(files: Files) -> bool:
    return any(files.has(name) for name in (*SAFETENSORS, *PICKLES))


def _check_decided(foreign: Foreign, overrides: dict[str, Any]) -> None:
    """Refuses preprocessing that differs from the checkpoint's own, unless the user chose it."""
    # Only a new head can learn other preprocessing. Kept classes, a zero-shot head and bare
    # features are still the checkpoint's own outputs.
    keeps_outputs = overrides.get("keep_classes") or overrides.get("cosine_head")
    if (
        is_head_new(foreign.config, overrides)
        and not keeps_outputs
        and overrides.get("num_classes") != 0
    ):
        return
    for setting, message in foreign.undecided.items():
        if setting in overrides:
            continue
        if setting != "image_size" or foreign.config.num_classes:
            raise ValueError(message)
        warn(f"{message} That is used.")  # Without a trained head, no prediction is affected.


def _translated(foreign: Foreign, overrides: dict[str, Any], outline: Outliner) -> Checkpoint:
    _check_decided(foreign, overrides)
    source, config, tensors = foreign.source, foreign.config, foreign.tensors
    if tensors is None:
        return Checkpoint(config, None, defaults=foreign.defaults)
    # Cap the depth: a bad config could take hours to outline. A missing block still raises.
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


def _read_path(path: Path, name: str, load_weights: bool, overrides: dict[str, Any]) -> Foreign:
    if not name or not path.exists():
        raise _not_found(path, name)
    if path.is_dir():
        _check_not_trainer_output(path)
        return _read_files(_with_adapter(Folder(path)), load_weights, overrides)
    if path.suffix == ".npz":
        return google.read(path, load_weights, overrides.get("image_size"))
    if path.name in ("model.safetensors", "config.json", ADAPTER, peft.WEIGHTS):
        return _read_files(_with_adapter(Folder(path.parent)), load_weights, overrides)
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle"):
        raise refuse_pickle(path)
    raise ValueError(
        f"{path} is not a checkpoint. Pass a .keras file, an .npz file, or a folder with "
        "config.json and model.safetensors."
    )


def _check_not_trainer_output(folder: Path) -> None:
    """A Trainer's output folder has its checkpoints inside, and at most a config of its own."""
    has_model = (folder / "config.json").exists() and _has_weights(Folder(folder))
    if has_model or (folder / ADAPTER).exists():
        return
    files = (*SAFETENSORS, *PICKLES, ADAPTER, "model.keras")
    names = {path.parent.name for file in files for path in folder.glob(f"*/{file}")}
    if not names:
        return
    latest_first = sorted(names, key=lambda name: (len(name), name), reverse=True)
    best = ""
    state = folder / latest_first[0] / "trainer_state.json"
    if state.is_file():
        best = re.split(r"[/\\]", str(read_json(state).get("best_model_checkpoint")))[-1]
    example = f"The Trainer's best is {folder / best}" if best in names else "Pass one of them"
    raise FileNotFoundError(
        f"{folder} is not a checkpoint, but it holds {some(latest_first, 10)}. {example}."
    )


def _read_files(files: Files, load_weights: bool, overrides: dict[str, Any]) -> Foreign:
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
    if isinstance(files, peft.Adapter):
        settings = files.with_its_head(settings)
    reader = timm if "architecture" in settings else transformers
    try:
        foreign = reader.read(files, settings, load_weights)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"A setting of {files.name} has the wrong type: {error}") from error
    if foreign.config.num_classes != 1:
        return foreign
    config = foreign.config.replace(task=heads.task_of_one_output(settings, overrides))
    return dataclasses.replace(foreign, config=config)
