"""Changes a checkpoint's head, size and channels. This happens once, whatever its format."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_vit.checkpoints import classes
from keras_vit.checkpoints.checkpoint import Checkpoint, LazyArray
from keras_vit.config import (
    CLASSIFIERS,
    POOLINGS,
    POSITIONS,
    ModelConfig,
    ViTConfig,
    checks,
    stored_grid,
    versions,
    weight_channels,
)
from keras_vit.layers import interpolation_matrix

Weights = dict[str, LazyArray]
_PATCH_BIAS = "embedding/projection/bias"

# Trained weights have no meaning under other values of these.
_ARCHITECTURE = (
    *("patch_size", "hidden_dim", "num_layers", "num_heads", "mlp_dim", "stem"),
    *("positions", "position_placement", "mlp", "qkv_bias", "key_bias", "layer_scale"),
    *("registers", "distillation_token", "pre_norm", "final_norm", "projection_dim"),
    *("depths", "width", "stage_dims", "groups"),
)


def adapt(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    """Returns the checkpoint with those settings changed, and its weights to match.

    A new head or new adapters are left out, so that the model keeps their initial values.
    """
    old = checkpoint.config
    has_weights = checkpoint.weights is not None
    unset = ("image_size", "num_classes", "class_names")  # `None` asks for no change to these.
    requested = {k: v for k, v in overrides.items() if v is not None or k not in unset}
    new_names = requested.pop("rename_classes", None)
    if new_names is not None:
        old = classes.renamed(old, new_names)
    keep_classes = checks.flag("keep_classes", requested.pop("keep_classes", False))
    changes = {**checkpoint.defaults, **requested}

    new_head = is_head_new(old, requested)
    if keep_classes and is_head_new(old, {"task": requested.get("task", old.task)}):
        raise ValueError(f"A head for {old.task} has no classes that another task could keep.")
    if keep_classes and new_head:
        new_head = False
        changes = {"num_classes": None, "class_names": None} | changes
        names = old.replace(**changes).class_names or [""]
        if not set(names).issubset(old.class_names or ()):  # New classes end the checkpoint's crop.
            changes["crop_fraction"] = requested.get("crop_fraction")
    if new_head:
        changes = _for_a_new_head(old, changes, requested)
    if changes.get("channels", old.channels) != old.channels:
        changes = _statistics(old, checks.integer("channels", changes["channels"])) | changes
        if has_weights and isinstance(old, ViTConfig):  # The bias absorbs the change of mean.
            changes = {"patch_bias": True} | changes
    if isinstance(old, ViTConfig):
        # A model of variable size keeps its positions as they are, so they are resized once.
        keeps_grid = has_weights and changes.get("variable_size", old.variable_size)
        changes = {"position_grid": stored_grid(old) if keeps_grid else None} | changes
    new = old.replace(**changes)
    if checkpoint.weights is None:
        return Checkpoint(new, None)

    for name in _ARCHITECTURE:
        if getattr(old, name, None) != getattr(new, name, None):
            raise _incompatible(name, old, new)
    weights, roles = dict(checkpoint.weights), checkpoint.roles
    if new_head or getattr(old, "pre_logits_dim", None) != getattr(new, "pre_logits_dim", None):
        weights = {name: read for name, read in weights.items() if roles[name] != "head"}
    elif keep_classes:
        weights = classes.with_classes_kept(weights, old, new)
    if isinstance(old, ViTConfig) and isinstance(new, ViTConfig):
        weights = _with_pooling(weights, old, new, keeps_head=new.num_classes > 0 and not new_head)
        weights = _with_patch_bias(weights, old, new)
        weights = _with_positions(weights, roles, old, new)
        if old.lora_rank != new.lora_rank:
            weights = _with_adapters_merged(weights, roles)
    if weight_channels(old) != weight_channels(new):
        weights = _with_channels(weights, old, new)
    return Checkpoint(new, weights, roles)


def is_head_new(old: ModelConfig, requested: Mapping[str, Any]) -> bool:
    """Whether these changes name new outputs, or a task whose outputs mean something else."""
    if requested.get("num_classes") is not None or requested.get("class_names") is not None:
        return True
    task = requested.get("task", old.task) or "classification"
    return task != old.task and not (task in CLASSIFIERS and old.is_classifier)


def _for_a_new_head(
    old: ModelConfig, changes: dict[str, Any], requested: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the changes, with the old head's settings undone."""
    head: dict[str, Any] = dict.fromkeys(("num_classes", "class_names", "pre_logits_dim"))
    # A classifier's new head is single-label by default. Regression and segmentation stay.
    resets_task = old.is_classifier or requested.get("num_classes") == 0
    task = None if resets_task or "multi_label" in requested else old.task
    head |= {"head_bias": 0.0, "task": task, "cosine_head": False}
    changes = {k: v for k, v in head.items() if hasattr(old, k)} | changes
    if requested.get("num_classes") != 0:
        if old.num_classes or old.pixel_range == versions.FULL_16_BITS:
            changes |= {"pixel_range": requested.get("pixel_range")}  # The new head's data decides.
        if not requested.get("cosine_head"):  # A zero-shot head keeps the checkpoint's crop.
            changes |= {"crop_fraction": requested.get("crop_fraction")}
    return changes


def _incompatible(name: str, old: ModelConfig, new: ModelConfig) -> ValueError:
    return ValueError(
        f"The weights were trained with `{name}={getattr(old, name)!r}`, so it cannot become "
        f"{getattr(new, name)!r}. For a new architecture, use "
        "`from_preset(..., load_weights=False)`."
    )


def _with_pooling(weights: Weights, old: ViTConfig, new: ViTConfig, keeps_head: bool) -> Weights:
    """The pooling may change only if no trained layer reads its output."""
    if old.pooling == new.pooling:
        return weights
    feeds_trained_layer = new.projection_dim or new.final_norm == "after_pooling"
    if (
        old.class_token != new.class_token
        or POOLINGS[new.pooling].has_weights
        or feeds_trained_layer
    ):
        raise _incompatible("pooling", old, new)
    if keeps_head:
        raise ValueError(
            f"The head was trained with `pooling={old.pooling!r}`. To change that, also pass "
            "`class_names` or `num_classes` for a new head."
        )
    return {name: read for name, read in weights.items() if not name.startswith("pooling/")}


def _with_patch_bias(weights: Weights, old: ViTConfig, new: ViTConfig) -> Weights:
    if old.patch_bias == new.patch_bias:
        return weights
    if old.patch_bias:
        raise _incompatible("patch_bias", old, new)
    return weights | {_PATCH_BIAS: lambda: np.zeros(new.hidden_dim)}


def _mapped(read: LazyArray, change: Callable[[np.ndarray], np.ndarray]) -> LazyArray:
    return lambda: change(np.asarray(read(), "float64"))


def _with_adapters_merged(weights: Weights, roles: Mapping[str, str]) -> Weights:
    """Merges each LoRA adapter into its layer's kernel."""

    def merged_kernel(layer: str) -> np.ndarray:
        kernel = weights[f"{layer}/kernel"]()
        return kernel + weights[f"{layer}_lora/down"]() @ weights[f"{layer}_lora/up"]()

    merged = {name: read for name, read in weights.items() if roles.get(name) != "adapter"}
    for name in weights.keys() - merged.keys():
        if name.endswith("_lora/down"):
            layer = name.removesuffix("_lora/down")
            merged[f"{layer}/kernel"] = functools.partial(merged_kernel, layer)
    return merged


def _with_positions(
    weights: Weights, roles: Mapping[str, str], old: ViTConfig, new: ViTConfig
) -> Weights:
    if stored_grid(old) == stored_grid(new):
        return weights
    if reason := POSITIONS[old.positions].why_one_size:
        raise ValueError(
            f"{reason}, so they cannot be resized. Keep `image_size={old.image_size}`."
        )
    rows, columns = (  # Two (new, old) matrices.
        keras.ops.convert_to_numpy(interpolation_matrix(before, after, new.position_resize))
        for before, after in zip(stored_grid(old), stored_grid(new), strict=True)
    )

    def resize_table(table: np.ndarray) -> np.ndarray:
        prefix, patches = np.split(table, [-math.prod(stored_grid(old))])
        grid = np.tensordot(rows, patches.reshape(*stored_grid(old), -1), axes=1)
        return np.concatenate([prefix, (columns @ grid).reshape(-1, table.shape[-1])])

    resizers = {
        "table": resize_table,
        "y_table": lambda table: rows @ table,
        "x_table": lambda table: columns @ table,
    }
    resized = dict(weights)
    for name, read in weights.items():
        if roles.get(name) == "positions":
            resized[name] = _mapped(read, resizers[name.split("/")[-1]])
    return resized


def _channel_weights(old: int, new: int) -> np.ndarray:
    """Returns `(old, new)` weights that make each old channel a mean of some new ones.

    New channel j stands in for old channel j mod `old`. An old channel that has no stand-in
    is the mean of them all, so a grey picture stays the same picture.
    """
    averaging = (np.arange(new) % old == np.arange(old)[:, None]).astype("float64")
    averaging[new:] = 1
    return averaging / averaging.sum(axis=1, keepdims=True)


def _starts_with_convolution(config: ModelConfig) -> bool:
    return not isinstance(config, ViTConfig) or config.stem is not None


def _statistics(old: ModelConfig, channels: int) -> dict[str, Any]:
    """Returns the mean and deviation for another number of channels."""
    statistics = {}
    for name in ("mean", "std"):
        values = np.broadcast_to(getattr(old, name), weight_channels(old))
        if channels == 1 and len(values) == 3 and _starts_with_convolution(old):
            # Summed kernels would be standardised to another scale, so the weights keep
            # their three channels and normalisation repeats the grey one.
            statistics[name] = values.tolist()
        elif channels == 1 or len(set(values)) == 1:
            statistics[name] = [float(values.mean() if len(set(values)) > 1 else values[0])]
        else:
            statistics[name] = np.resize(values, channels).tolist()
    return statistics


def _with_channels(weights: Weights, old: Any, new: ModelConfig) -> Weights:
    if isinstance(getattr(old, "stem", None), keras.Model):
        raise ValueError("A Keras stem's channels cannot be changed. Build a new stem for them.")
    before, after = weight_channels(old), weight_channels(new)
    old_mean, old_std = (np.broadcast_to(values, before) for values in (old.mean, old.std))
    new_mean, new_std = (np.broadcast_to(values, after) for values in (new.mean, new.std))
    # In normalised pixels, old = mixing @ new + offset.
    averaging = _channel_weights(before, after)
    mixing = averaging * new_std / old_std[:, None]
    offset = (averaging @ new_mean - old_mean) / old_std

    def mixed(kernel: np.ndarray) -> np.ndarray:
        width = kernel.shape[-1]
        shape = (*kernel.shape[:2], after, width) if kernel.ndim == 4 else (-1, width)
        return (mixing.T @ kernel.reshape(-1, before, width)).reshape(shape)

    convolutions = ("stem/root/kernel", "stem/stage_0_unit_0/kernel", "resnet/root/kernel")
    first_kernels = (*convolutions, "embedding/projection/kernel")
    name = next((name for name in first_kernels if name in weights), None)
    if name is None:  # The overrides are only being checked.
        return weights

    def shifted(bias: np.ndarray) -> np.ndarray:
        kernel = weights[name]().reshape(-1, before, len(bias))  # (pixels, channels, width)
        return bias + (offset @ kernel).sum(0)

    changed = {name: _mapped(weights[name], mixed)}
    if not _starts_with_convolution(old):
        if _PATCH_BIAS not in weights:
            raise ValueError("Other `channels` for trained weights need `patch_bias=True`.")
        changed[_PATCH_BIAS] = _mapped(weights[_PATCH_BIAS], shifted)
    return weights | changed
