"""What `ViT` and `BiT` share: loading, adapting, predicting, compiling and saving."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_vit import checkpoints, migrations
from keras_vit.backend import Tensor, default_precision, fastest_precision
from keras_vit.checkpoints import Outline
from keras_vit.config import (
    ModelConfig,
    checks,
    fields_of,
    give_place,
    place_of,
    versions,
)
from keras_vit.data import Provenance
from keras_vit.layers import without_memory, without_random_weights
from keras_vit.models import anomaly_statistics, guards, outer_model_checks, quantization, weights
from keras_vit.models.fit import FitMethods
from keras_vit.models.prediction_methods import PredictionMethods, outputs_of
from keras_vit.models.state import ModelState, state_of
from keras_vit.tasks import TASKS

_KERAS_ARGUMENTS = ("name", "dtype", "trainable")
_FREEZING = ("lora_rank", "frozen_blocks")
# Settings that leave an image's features as they were.
_SAME_FEATURES = {*_FREEZING, "rename_classes", "variable_size", "rematerialize"}
_STATISTICS = "anomaly_statistics"  # In a saved model's weights.


class ImageModel(FitMethods, PredictionMethods, keras.Model):
    """A functional model of images that is described by its `config`."""

    _config_class: ClassVar[type[ModelConfig]] = ModelConfig
    config: ModelConfig

    def __init__(
        self,
        config: ModelConfig,
        images: Tensor,
        features: Tensor,
        head: Sequence[keras.Layer],
        name: str,
        dtype: Any,
        trainable: bool,
        **spatial: Any,
    ) -> None:
        """`spatial` is what the head reads beside the features, from `dense_inputs`."""
        outputs = features
        for layer in head:
            outputs = layer(outputs, **spatial)
            give_place(layer.weights, 0, "head")
        super().__init__(inputs=images, outputs=outputs, name=name)
        self.config = config
        self._head_length = len(head)
        self._runtime_state = ModelState(head_inputs={"features": features, **spatial})
        self._is_auto = _is_auto(dtype)
        # A functional model ignores `dtype`, and loss scaling reads it.
        if (policy := policy_for(config, dtype)) is not None:
            self.dtype_policy = policy
        if not trainable:  # Setting it to true would thaw a frozen stem.
            self.trainable = False

    @classmethod
    def from_preset(
        cls, preset: str | os.PathLike[str], load_weights: bool = True, **overrides: Any
    ) -> Self:
        """Builds a model from a preset or a checkpoint.

        Args:
            preset: A name from `keras_vit.list_presets()`; "hf://owner/name", with
                "@revision" if wanted; a transformers, timm or PEFT LoRA folder; a Google `.npz`
                file; or a `.keras` file, or the run folder that holds one.
            load_weights: With `False`, only the architecture is taken.
            **overrides: Constructor arguments to change. `num_classes` or `class_names`
                attaches a new zero-initialised head, and `num_classes=0` removes the head.
                With `keep_classes=True`, the new head keeps what the old one knew of classes of
                the same names. `rename_classes={"old": "new"}` changes only names.
                `image_size` interpolates the positions and `channels` adapts the first
                weights.

        Example:
            >>> model = keras_vit.ViT.from_preset("vit_b16", class_names=["cat", "dog"],
            ...                                   image_size=384)  # doctest: +SKIP
        """
        checks.flag("load_weights", load_weights)
        if is_run_of_folds(preset):
            raise ValueError(
                f"{preset} holds a model for each fold. Open one, such as its fold_1, or all with "
                "`keras_vit.Ensemble.from_folds`."
            )
        if file := checkpoints.keras_file(preset):
            saved = weights.load_keras_file(file)
            if not isinstance(saved, ImageModel):
                raise ValueError(
                    f"{file} holds a {type(saved).__name__}, not a keras_vit classifier. "
                    "Open it with `keras.models.load_model`."
                )
            cls._class_for(saved.config, preset)  # Raises for another family.
            state_of(saved).origin = weights.digest(saved)
            state_of(saved).provenance = Provenance.of_model_file(file)
            if load_weights and not overrides:
                return saved
            return saved._derive(overrides, load_weights)

        # Validate the task first, because the download can take minutes.
        checks.choice("task", overrides.get("task") or "classification", TASKS)
        options = {key: overrides.pop(key) for key in _KERAS_ARGUMENTS if key in overrides}
        checkpoint = checkpoints.read(preset, load_weights, overrides, cls._config_class, outline)
        model = cls._class_for(checkpoint.config, preset)._from_checkpoint(checkpoint, options)
        state_of(model).origin = weights.digest(model) if load_weights else None
        return model

    def reconfigure(self, **overrides: Any) -> Self:
        """Returns a new model with a copy of these weights, and leaves this one untouched.

        Args:
            **overrides: As for `from_preset`. The new model is not compiled.

        Example:
            >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=1)
            >>> model.reconfigure(image_size=(64, 48), dropout=0.1).input_shape
            (None, 64, 48, 3)
        """
        return self._derive(overrides, load_weights=True)

    def _derive(self, overrides: dict[str, Any], load_weights: bool) -> Self:
        options = {"name": self.name, "dtype": "auto" if self._is_auto else self.dtype_policy}
        options |= {key: overrides.pop(key) for key in _KERAS_ARGUMENTS if key in overrides}
        checkpoint = checkpoints.adapt(weights.snapshot(self, load_weights), overrides)
        model = self._from_checkpoint(checkpoint, options)
        if load_weights:
            state_of(model).origin = state_of(self).origin
            state_of(model).provenance = state_of(self).provenance
            changed = {k for k, x in overrides.items() if getattr(self.config, k, None) != x}
            if changed <= _SAME_FEATURES and not checkpoints.is_head_new(self.config, overrides):
                anomaly_statistics.attach(model, anomaly_statistics.of(self))
        old, new = self.config, model.config
        freezing_changed = any(getattr(old, k, None) != getattr(new, k, None) for k in _FREEZING)
        if load_weights and "trainable" not in options and not freezing_changed:
            weights.freeze(model, weights.frozen(self))
            if checkpoints.is_head_new(old, overrides) or overrides.get("pre_logits_dim"):
                for layer in head_of(model):
                    layer.trainable = True
        return model

    @classmethod
    def _from_checkpoint(cls, checkpoint: checkpoints.Checkpoint, options: dict[str, Any]) -> Self:
        settings = fields_of(checkpoint.config) | options
        if checkpoint.weights is None:
            return cls(**settings)
        with without_random_weights():
            model = cls(**settings)
        weights.assign(model, checkpoint)
        return model

    @classmethod
    def _class_for(cls, config: ModelConfig, preset: object) -> type[Self]:
        """Returns `cls`, or on this base class the model class that `config` describes."""
        for candidate in ImageModel.__subclasses__() if cls is ImageModel else [cls]:
            if type(config) is candidate._config_class:
                return candidate
        raise checkpoints.wrong_family(preset, type(config))

    def embed(self, images: Any, batch_size: int = 16) -> np.ndarray:
        """Returns `(images, width)` features: the pooled output, before any part of the head.

        Args:
            images: As for `classify`.
            batch_size: Images computed at once.

        Example:
            >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=1)
            >>> model.embed(np.zeros((50, 70, 3), "uint8")).shape
            (1, 24)
        """
        features = feature_model(self)
        batches = list(outputs_of(features, self.config, images, batch_size))
        return np.concatenate(batches or [np.empty((0, features.output_shape[-1]), "float32")])

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        guards.check_batch(self.config, inputs)
        outer_model_checks.check(self)
        return super().__call__(inputs, *args, **kwargs)

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        """As Keras's. This is how JAX's loops call a model."""
        guards.check_batch(self.config, args[2] if len(args) > 2 else None)  # The inputs.
        return super().stateless_call(*args, **kwargs)

    def quantize(self, mode: str | None = None, config: Any = None, **kwargs: Any) -> Any:
        """As Keras's `quantize`, in place. The result saves and loads, but cannot be changed.

        Example:
            >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=1)
            >>> report = model.quantize("int8")  # doctest: +SKIP
        """
        call = quantization.record(mode, config, kwargs)
        with quantization.quietly():
            report = super().quantize(mode, config=config, **kwargs)
        state_of(self).quantizations.append(call)
        state_of(self).feature_model = None
        return report

    def save_own_variables(self, store: Any) -> None:
        """The statistics are no weights, so that a model has the same ones with and without."""
        super().save_own_variables(store)
        if statistics := anomaly_statistics.of(self):
            store[_STATISTICS] = np.frombuffer(statistics.to_bytes(), "uint8")
            store[f"{_STATISTICS}_digest"] = np.frombuffer(anomaly_statistics.digest(self), "uint8")

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        super().load_own_variables({k: store[k] for k in keys if not k.startswith(_STATISTICS)})
        if _STATISTICS in keys:
            content, digest = (np.array(store[_STATISTICS + x]).tobytes() for x in ("", "_digest"))
            statistics = anomaly_statistics.AnomalyStatistics.from_bytes(content)
            state_of(self).anomaly_statistics = digest, statistics

    def get_config(self) -> dict[str, Any]:
        options = {"name": self.name, "dtype": saved_precision(self), "trainable": self.trainable}
        quantized = copy.deepcopy(state_of(self).quantizations)
        state = {"frozen": [] if quantized else weights.frozen(self), "quantized": quantized}
        return versions.stamped(options | state | self.config.to_dict())

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = migrations.model_config(config)
        frozen, stem = config.pop("frozen", None), config.get("stem")
        quantized = config.pop("quantized", [])
        if isinstance(stem, dict) and "class_name" in stem:
            config["stem"] = keras.saving.deserialize_keras_object(stem, custom_objects)
        model = cls(**config)
        if frozen is not None:
            weights.freeze(model, frozen)
        for call in quantized:
            model.quantize(**keras.saving.deserialize_keras_object(call))
        return model


def is_run_of_folds(path: Any) -> bool:
    """Whether this names a folder that `train --folds` wrote."""
    is_path = isinstance(path, str | os.PathLike) and path not in checkpoints.PRESETS
    return is_path and os.path.isfile(os.path.join(os.path.expanduser(path), "folds.json"))


def _is_auto(dtype: Any) -> bool:
    return isinstance(dtype, str) and dtype == "auto"


def policy_for(config: ModelConfig, dtype: Any) -> Any:
    """Returns `dtype`, or for "auto" the fastest precision on this backend and device."""
    if dtype is None:
        return default_precision(config)
    return fastest_precision(config) if _is_auto(dtype) else dtype


def saved_precision(model: ImageModel) -> str:
    """Returns the policy that a model is saved with. What "auto" chose suits only this machine."""
    return "float32" if model._is_auto else model.dtype_policy.name


def feature_model(model: ImageModel) -> keras.Model:
    """Returns the model without its head. The two share their weights."""
    state = state_of(model)
    if state.feature_model is None:
        last = model.layers[-1 - model._head_length]
        state.feature_model = keras.Model(model.input, last.output)
    return state.feature_model


def with_features(model: Any) -> Any:
    """Returns what gives a classifier's logits and then its features, side by side, in one pass."""
    if not isinstance(model, ImageModel):
        return model.with_features
    outputs = keras.ops.concatenate([model.output, feature_model(model).output], axis=-1)
    return keras.Model(model.input, outputs)


def head_of(model: ImageModel) -> list[keras.Layer]:
    """Returns the layers that follow the features."""
    return model.layers[len(model.layers) - model._head_length :]


def outline(config: ModelConfig) -> dict[str, Outline]:
    """Returns the shape and the role of each weight of an architecture, and allocates none."""

    def build() -> dict[str, Outline]:
        model = ImageModel._class_for(config, "The checkpoint")(**fields_of(config))
        named = weights.named_weights(model).items()
        return {name: Outline(tuple(w.shape), place_of(w).role) for name, w in named}

    return without_memory(build)


def dense_inputs(pixels: Tensor, maps: Sequence[Tensor], grid: Any) -> dict[str, Any]:
    """Returns what a dense head reads beside the pooled features, as its keyword arguments.

    Of the blocks' `maps` it gets the last of each quarter, since early ones keep more detail.
    """
    quarters = sorted({math.ceil(len(maps) * quarter / 4) - 1 for quarter in (1, 2, 3, 4)})
    return {"pixels": pixels, "maps": [maps[index] for index in quarters], "grid": grid}
