"""Changes a checkpoint's head, size and channels. This happens once, whatever its format."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_vit.checkpoints.layout import Checkpoint, LazyArray
from keras_vit.config import (
    BiTConfig,
    ModelConfig,
    ViTConfig,
    checks,
    output_dim,
    resnet_of,
    stored_grid,
    weight_channels,
)
from keras_vit.layers import interpolation_matrix

Weights = dict[str, LazyArray]

# Trained weights have no meaning under other values of these.
_ARCHITECTURE = (
    *("patch_size", "hidden_dim", "num_layers", "num_heads", "mlp_dim", "stem", "pooling"),
    *("positions", "position_placement", "mlp", "qkv_bias", "layer_scale"),
    *("depths", "width", "stage_dims", "groups"),
)


def adapt(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Checkpoint:
    """Returns the checkpoint with those settings changed, and its weights to match."""
    old, has_weights = checkpoint.config, checkpoint.weights is not None
    unset = ("image_size", "num_classes", "class_names")  # `None` asks for no change to these.
    asked = {k: v for k, v in overrides.items() if v is not None or k not in unset}
    changes = {**checkpoint.defaults, **asked}

    new_head = "num_classes" in asked or "class_names" in asked
    if new_head:
        head: dict[str, Any] = dict.fromkeys(("num_classes", "class_names", "pre_logits_dim"))
        head |= {"head_bias": 0.0, "multi_label": False}
        changes = {k: v for k, v in head.items() if hasattr(old, k)} | changes
    if changes.get("channels", old.channels) != old.channels:
        changes = _statistics(old, checks.integer("channels", changes["channels"])) | changes
    if isinstance(old, ViTConfig):
        # A model of variable size keeps its positions as they are, so they are resized once.
        keeps = has_weights and changes.get("variable_size", old.variable_size)
        changes = {"position_grid": stored_grid(old) if keeps else None} | changes
    new = old.replace(**changes)
    if checkpoint.weights is None:
        return Checkpoint(new, None)

    for name in _ARCHITECTURE:
        if getattr(old, name, None) != getattr(new, name, None):
            raise ValueError(
                f"The weights were trained with `{name}={getattr(old, name)!r}`, so it cannot "
                f"become {getattr(new, name)!r}. For a new architecture, use "
                "`from_preset(..., load_weights=False)`."
            )
    weights = dict(checkpoint.weights)
    if new_head or getattr(old, "pre_logits_dim", None) != getattr(new, "pre_logits_dim", None):
        weights = _with_new_head(weights, new)
    if isinstance(old, ViTConfig) and isinstance(new, ViTConfig):
        weights = _with_positions(weights, old, new)
        if old.lora_rank != new.lora_rank:
            weights = _with_adapters(weights, new)
    if weight_channels(old) != weight_channels(new):
        weights = _with_channels(weights, old, new)
    return Checkpoint(new, weights)


def _then(read: LazyArray, change: Callable[[np.ndarray], np.ndarray]) -> LazyArray:
    return lambda: change(np.asarray(read(), "float64"))


def _body_width(config: Any) -> int:
    is_bit = isinstance(config, BiTConfig)
    return output_dim(resnet_of(config)) if is_bit else config.stem.output_shape[-1]


def _with_new_head(weights: Weights, config: Any) -> Weights:
    kept = {k: v for k, v in weights.items() if not k.startswith(("head/", "pre_logits/"))}
    width = config.hidden_dim if isinstance(config, ViTConfig) else _body_width(config)
    if hidden := getattr(config, "pre_logits_dim", None):
        kept["pre_logits/kernel"] = _drawn(width, hidden)
        kept["pre_logits/bias"] = lambda: np.zeros(hidden)
    if config.num_classes:
        kept["head/kernel"] = lambda: np.zeros((hidden or width, config.num_classes), "float32")
        kept["head/bias"] = lambda: np.full(config.num_classes, config.head_bias)
    return kept


def _with_adapters(weights: Weights, new: ViTConfig) -> Weights:
    """Merges any LoRA adapters into their kernels, and adds new ones that change nothing yet."""
    kept = {name: read for name, read in weights.items() if "_lora/" not in name}
    for index, part in itertools.product(range(new.num_layers), ("query", "value")):
        name = f"block_{index}/attention/{part}"
        down, up = f"{name}_lora/down", f"{name}_lora/up"
        if down in weights:
            factors = (weights[key] for key in (f"{name}/kernel", down, up))
            kept[f"{name}/kernel"] = functools.partial(lambda w, a, b: w() + a() @ b(), *factors)
        if new.lora_rank:
            kept[down] = _drawn(new.hidden_dim, new.lora_rank)
            kept[up] = functools.partial(np.zeros, (new.lora_rank, new.hidden_dim))
    return kept


def _drawn(*shape: int) -> LazyArray:
    draw = functools.partial(keras.initializers.LecunNormal(), shape)
    return lambda: keras.ops.convert_to_numpy(draw())


def _with_positions(weights: Weights, old: ViTConfig, new: ViTConfig) -> Weights:
    if stored_grid(old) == stored_grid(new):
        return weights
    if old.positions == "relative":
        raise ValueError(
            "Relative positions are offsets along one grid's raster order, so they cannot be "
            f"resized. Keep `image_size={old.image_size}`."
        )
    rows, columns = (
        keras.ops.convert_to_numpy(interpolation_matrix(before, after, new.position_resize))
        for before, after in zip(stored_grid(old), stored_grid(new), strict=True)
    )

    def resize_table(table: np.ndarray) -> np.ndarray:
        for_class, patches = np.split(table, [int(old.class_token)])
        grid = np.tensordot(rows, patches.reshape(*stored_grid(old), -1), axes=1)
        return np.concatenate([for_class, (columns @ grid).reshape(-1, table.shape[-1])])

    resizers = {"table": resize_table, "y_table": rows.__matmul__, "x_table": columns.__matmul__}
    return {
        name: _then(read, resize) if (resize := resizers.get(name.split("/")[-1])) else read
        for name, read in weights.items()
    }


def _mixing(old: int, new: int) -> np.ndarray:
    """Returns `(old, new)` shares that make each old channel a mean of some new ones.

    New channel j stands in for old channel j mod `old`. An old channel that has no stand-in
    is the mean of them all, so a grey picture stays the same picture.
    """
    shares = (np.arange(new) % old == np.arange(old)[:, None]).astype("float64")
    shares[new:] = 1
    return shares / shares.sum(axis=1, keepdims=True)


def _starts_with_convolution(config: ModelConfig) -> bool:
    return not isinstance(config, ViTConfig) or config.stem is not None


def _statistics(old: ModelConfig, channels: int) -> dict[str, Any]:
    """Returns the mean and deviation for another number of channels."""
    found = {}
    for name in ("mean", "std"):
        values = np.broadcast_to(getattr(old, name), weight_channels(old))
        if channels == 1 and len(values) == 3 and _starts_with_convolution(old):
            # Summed kernels would be standardised to another scale, so the weights keep
            # their three channels and normalisation repeats the grey one.
            found[name] = values.tolist()
        elif channels == 1 or len(set(values)) == 1:
            found[name] = [float(values.mean() if len(set(values)) > 1 else values[0])]
        else:
            found[name] = np.resize(values, channels).tolist()
    return found


def _with_channels(weights: Weights, old: Any, new: ModelConfig) -> Weights:
    if isinstance(getattr(old, "stem", None), keras.Model):
        raise ValueError("A Keras stem's channels cannot be changed. Build a new stem for them.")
    before, after = weight_channels(old), weight_channels(new)
    old_mean, old_std = (np.broadcast_to(values, before) for values in (old.mean, old.std))
    new_mean, new_std = (np.broadcast_to(values, after) for values in (new.mean, new.std))
    # In normalised pixels, old = mixing @ new + offset.
    shares = _mixing(before, after)
    mixing = shares * new_std / old_std[:, None]
    offset = (shares @ new_mean - old_mean) / old_std

    def mixed(kernel: np.ndarray) -> np.ndarray:
        width = kernel.shape[-1]
        shape = (7, 7, after, width) if kernel.ndim == 4 else (-1, width)
        return (mixing.T @ kernel.reshape(-1, before, width)).reshape(shape)

    first = ("stem/root/kernel", "resnet/root/kernel", "embedding/projection/kernel")
    name = next((name for name in first if name in weights), None)
    if name is None:  # The overrides are only being checked.
        return weights
    changed = {name: _then(weights[name], mixed)}
    if not _starts_with_convolution(old):
        changed["embedding/projection/bias"] = _then(
            weights["embedding/projection/bias"],
            lambda bias: bias + (offset @ weights[name]().reshape(-1, before, len(bias))).sum(0),
        )
    return weights | changed
