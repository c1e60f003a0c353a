"""Merges a LoRA adapter that PEFT saved, and the layers saved with it, into its base's tensors."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.checkpoints.formats.rules import require
from keras_vit.checkpoints.tensors import Files, Stored, Tensors, open_file, renamed, unwrapped

WEIGHTS = "adapter_model.safetensors"
_MERGE = (
    "Merge it with PEFT, by `model.merge_and_unload().save_pretrained(folder)` into a new folder, "
    "and pass that."
)
# These are followed, show in the tensors, or matter only in training. Any other must be off.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("bias", "lora_bias", "modules_to_save", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode", "eva_config"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# The others, such as PiSSA, also change the base's weights, and do not save them.
_INITIALIZERS = (True, False, "gaussian", "eva", "orthogonal")
_HEADS = ("classifier.weight", "classifier.1.weight", "cls_classifier.weight", "head.weight")


def check(source: str, settings: dict[str, Any]) -> None:
    """Refuses any adapter but a LoRA or a DoRA whose arithmetic is known."""
    if (kind := settings.get("peft_type")) != "LORA":
        raise ValueError(f"{source} holds an adapter of the type {kind}, not LORA. {_MERGE}")
    for key, value in settings.items():
        is_known = value in _INITIALIZERS if key == "init_lora_weights" else key in _KNOWN
        if value and not is_known:
            raise ValueError(
                f"{source} holds a LoRA adapter with `{key}={value!r}`, which is not read. {_MERGE}"
            )


def base_of(files: Files) -> Files:
    """Returns the files that hold the whole model's weights."""
    return files.base if isinstance(files, Adapter) else files


class Adapter:
    """An adapter and its base, as `Files`. The adapter's config and processor come first."""

    def __init__(self, own: Files, settings: dict[str, Any], base: Files) -> None:
        self.name, self.base, self._own, self._settings = own.name, base, own, settings

    def find(self, file: str, optional: bool = False) -> Path | None:
        # processor_config.json takes precedence, so the base's would hide the adapter's processor.
        if file == "processor_config.json" and self._own.find("preprocessor_config.json"):
            return self._own.find(file, optional)
        own = self._own.find(file, optional or file == "config.json")
        return own or self.base.find(file, optional)

    def has(self, file: str) -> bool:
        return self._own.has(file) or self.base.has(file)

    def converted(self) -> None:
        return None

    @functools.cached_property
    def tensors(self) -> Tensors:
        """The adapter's own tensors, by the names that their layers have in the base model."""
        if (path := self._own.find(WEIGHTS)) is None:
            raise ValueError(
                f"{self.name} holds an adapter without {WEIGHTS}, and a pickle is never read. "
                + _MERGE
            )
        # With `bias="all"`, PEFT repeats the biases of the layers that it saves whole.
        repeats = re.compile(r"\.(original_module|modules_to_save)\.")
        stored = {k: v for k, v in open_file(path).items() if not repeats.search(k)}
        return renamed(self.name, stored, _plain_name)

    @property
    def head_size(self) -> int | None:
        """The number of outputs of the head that was saved with the adapter, if one was."""
        names = [name for name in _HEADS if name in self.tensors]
        return require(self.name, self.tensors, names[0], 2).shape[0] if names else None

    def with_its_head(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns a `config.json` without what it says of a head that the adapter replaces."""
        if "architecture" in settings:
            saved_size = settings.get("pretrained_cfg", {}).get("num_classes")
            size = settings.get("num_classes", saved_size)
        else:
            size = len(settings.get("id2label") or ()) or settings.get("num_labels", 2)
        if self.head_size is None:
            return settings
        if "architecture" not in settings:
            settings = settings | {"architectures": None}  # The head's tensors decide the class.
        if self.head_size == size:
            return settings
        stale = ("id2label", "label_names", "labels", "problem_type")
        settings = {key: value for key, value in settings.items() if key not in stale}
        if saved := settings.get("pretrained_cfg"):
            settings["pretrained_cfg"] = {k: v for k, v in saved.items() if k not in stale}
        return settings | dict.fromkeys(("num_labels", "num_classes"), self.head_size)

    def merged_into(self, base: Tensors, rename: Callable[[str], str] = str) -> Tensors:
        """Returns the base's tensors as the adapter changes them. `rename` gives their names."""
        lora = {name: tensor for name, tensor in self.tensors.items() if ".lora_" in name}
        whole = {name: tensor for name, tensor in self.tensors.items() if name not in lora}
        merged = base | renamed(self.name, whole, rename)
        for layer in sorted({name.partition(".lora_")[0] for name in lora}):
            merged |= self._merged_layer(layer, lora, merged, rename)
        if lora:
            raise ValueError(f"{self.name} has the adapter tensor {min(lora)!r}. {_MERGE}")
        return merged

    def _merged_layer(
        self, layer: str, lora: Tensors, base: Tensors, rename: Callable[[str], str]
    ) -> Tensors:
        """Returns one layer's new tensors, and takes those that it uses out of `lora`."""
        if not {f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"} <= lora.keys():
            return {}
        down, up = lora.pop(f"{layer}.lora_A.weight"), lora.pop(f"{layer}.lora_B.weight")
        name = rename(f"{layer}.weight")
        if name not in base:  # PyTorch's MultiheadAttention, as in SigLIP's pooling.
            name = rename(f"{layer}.in_proj_weight")
        shape = (up.shape[0], *down.shape[1:])
        rank = down.shape[0]
        if name not in base or base[name].shape != shape or math.prod(up.shape[1:]) != rank:
            raise ValueError(
                f"The adapter in {self.name} does not fit its base, {self.base.name}, which has "
                f"no layer {layer!r} of the shape {shape}. Check `base_model_name_or_path`."
            )
        alpha = self._alpha(layer)
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        magnitude = None
        if self._settings.get("use_dora"):
            require(self.name, lora, f"{layer}.lora_magnitude_vector")
            magnitude = lora.pop(f"{layer}.lora_magnitude_vector")
        read = functools.partial(_merged_weight, base[name], down, up, scale, magnitude)
        merged = {name: Stored(shape, read)}

        bias_name = name.removesuffix("weight") + "bias"
        if bias_name in base and (delta := lora.pop(f"{layer}.lora_B.bias", None)):
            bias = base[bias_name]
            merged[bias_name] = Stored(bias.shape, lambda: _float(bias) + scale * _float(delta))
        return merged

    def _alpha(self, layer: str) -> float:
        """The first pattern that fits the end of a layer's name gives it an alpha of its own."""
        for pattern, alpha in (self._settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({unwrapped(pattern)})", layer):
                return alpha
        return self._settings.get("lora_alpha", 8)


def _plain_name(name: str) -> str:
    return unwrapped(name).removeprefix("base_model.model.").replace(".base_layer.", ".")


def _float(tensor: Stored) -> np.ndarray:
    return tensor.read().astype("float32")


def _merged_weight(
    weight: Stored, down: Stored, up: Stored, scale: float, magnitude: Stored | None
) -> np.ndarray:
    """A convolution's kernel is merged as a matrix too, with a row for each output."""
    outputs, rank = weight.shape[0], down.shape[0]
    delta = _float(up).reshape(outputs, rank) @ _float(down).reshape(rank, -1)
    merged = _float(weight).reshape(outputs, -1) + scale * delta
    if magnitude is not None:  # DoRA learns each row's length apart from its direction.
        lengths = np.linalg.norm(merged, axis=1, keepdims=True)
        merged *= _float(magnitude).reshape(outputs, 1) / lengths
    return merged.reshape(weight.shape)
