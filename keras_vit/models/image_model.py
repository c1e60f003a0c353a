"""What `ViT` and `BiT` share: loading, adapting, classifying, compiling and saving."""

import inspect
import json
import os
import weakref
from typing import Any, ClassVar, Self

import keras
import numpy as np

from keras_vit import checkpoints, inference
from keras_vit.backend import check_kernels, replicas
from keras_vit.checkpoints import fine_tuning_rates
from keras_vit.config import ModelConfig, checks, fields_of, versions
from keras_vit.layers import PixelNormalization, without_random_weights
from keras_vit.models import enclosing, guards, quantization, weights
from keras_vit.models.fitting import Fitting
from keras_vit.optimization import annealing, measures, objectives

# Kept outside the models, where Keras would take them for layers and save them.
_feature_models: weakref.WeakKeyDictionary[keras.Model, keras.Model] = weakref.WeakKeyDictionary()


def normalization_layer(config: ModelConfig, dtype: Any) -> keras.Layer:
    """Returns a model's first layer."""
    check_kernels()
    return PixelNormalization(config.mean, config.std, name="normalization", dtype=dtype)


def head_layer(config: ModelConfig) -> keras.Layer:
    """Returns a model's last layer, which starts at zero and keeps full precision."""
    return keras.layers.Dense(
        config.num_classes,
        kernel_initializer="zeros",
        bias_initializer=keras.initializers.Constant(config.head_bias),
        name="head",
        dtype="float32",
    )


class ImageModel(Fitting, keras.Model):
    """A functional image classifier that is described by its `config`."""

    _config_class: ClassVar[type[ModelConfig]] = ModelConfig
    config: ModelConfig

    def __init__(
        self, config: ModelConfig, images: Any, outputs: Any, name: str, dtype: Any, trainable: bool
    ) -> None:
        super().__init__(inputs=images, outputs=outputs, name=name)
        self.config = config
        self._origin: str | None = None  # Which checkpoint the weights started from, if any.
        self._quantized: tuple[str, ...] = ()  # Each call of `quantize`, as JSON.
        if dtype is not None:  # A functional model ignores `dtype`, and loss scaling reads it.
            self.dtype_policy = dtype
        if not trainable:  # Setting it to true would thaw a frozen stem.
            self.trainable = False

    @property
    def class_names(self) -> list[str] | None:
        """The name of each output, if the model has them."""
        return None if self.config.class_names is None else list(self.config.class_names)

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width that images are resized to."""
        return self.config.image_size

    @property
    def num_classes(self) -> int:
        """The outputs of the head, or 0 without one."""
        return self.config.num_classes

    @classmethod
    def from_preset(
        cls, preset: str | os.PathLike[str], load_weights: bool = True, **overrides: Any
    ) -> Self:
        """Builds a model from a preset or a checkpoint.

        Args:
            preset: A name from `keras_vit.list_presets()`; "hf://owner/name", with
                "@revision" if wanted; a transformers or timm folder; a Google `.npz` file;
                or a `.keras` file, or the run folder that holds one.
            load_weights: With `False`, only the architecture is taken.
            **overrides: Constructor arguments to change. `num_classes` or `class_names`
                attaches a new zero-initialised head, and `num_classes=0` removes the head.
                `image_size` interpolates the positions and `channels` adapts the first
                weights.

        Example:
            >>> model = keras_vit.ViT.from_preset("vit_b16", class_names=["cat", "dog"],
            ...                                   image_size=384)  # doctest: +SKIP
        """
        checks.flag("load_weights", load_weights)
        if file := checkpoints.keras_file(preset):
            saved = weights.load_keras_file(file)
            if not isinstance(saved, ImageModel):
                raise ValueError(
                    f"{file} holds a {type(saved).__name__}, not a keras_vit classifier. "
                    "Open it with `keras.models.load_model`."
                )
            cls._class_for(saved.config, preset)
            saved._origin = weights.digest(saved)
            if load_weights and not overrides:
                return saved
            return saved._derive(overrides, load_weights)

        options = {key: overrides.pop(key) for key in _KERAS_ARGUMENTS if key in overrides}
        checkpoint = checkpoints.read(preset, load_weights, overrides, cls._config_class)
        model = cls._class_for(checkpoint.config, preset)._from_checkpoint(checkpoint, options)
        model._origin = weights.digest(model) if load_weights else None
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
        options = {"name": self.name, "dtype": self.dtype_policy}
        options |= {key: overrides.pop(key) for key in _KERAS_ARGUMENTS if key in overrides}
        checkpoint = checkpoints.adapt(weights.snapshot(self, load_weights), overrides)
        model = self._from_checkpoint(checkpoint, options)
        model._origin = self._origin if load_weights else None
        old, new = self.config, model.config
        refreezes = any(getattr(old, k, None) != getattr(new, k, None) for k in _FREEZING)
        if load_weights and "trainable" not in options and not refreezes:
            new_head = any(overrides.get(key) for key in _HEAD_ARGUMENTS)
            thawed = ("head", "pre_logits") if new_head else ()
            weights.freeze(model, [n for n in weights.frozen(self) if not n.startswith(thawed)])
        return model

    @classmethod
    def _from_checkpoint(cls, checkpoint: checkpoints.Checkpoint, options: dict[str, Any]) -> Self:
        settings = fields_of(checkpoint.config) | options
        if checkpoint.weights is None:
            return cls(**settings)
        with without_random_weights():
            model = cls(**settings)
        weights.assign(model, checkpoint.weights)
        return model

    @classmethod
    def _class_for(cls, config: ModelConfig, preset: object) -> type[Self]:
        """Returns `cls`, or on this base class the model class that `config` describes."""
        for candidate in ImageModel.__subclasses__() if cls is ImageModel else [cls]:
            if type(config) is candidate._config_class:
                return candidate
        raise checkpoints.wrong_family(preset, type(config))

    def classify(
        self, images: Any, top_k: int = 5, batch_size: int = 16
    ) -> list[list[tuple[str, float]]]:
        """Returns a list for each image of its likeliest `(name, probability)` pairs.

        Args:
            images: A path, a Pillow image or an array of pixels from 0 to 255; or a list,
                a generator or a 4-D batch of them. Each is resized as the checkpoint expects.
            top_k: Pairs for each image. Classes without names are named by their index.
            batch_size: Images computed at once.

        Example:
            >>> model.classify("cat.jpg", top_k=1)  # doctest: +SKIP
            [[('Egyptian cat', 0.94)]]
        """
        checks.integer("top_k", top_k)
        guards.check_head(self)
        batches = inference.run(self, self.config, images, batch_size)
        return [inference.likeliest(row, self.config, top_k) for rows in batches for row in rows]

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
        batches = list(inference.run(features, self.config, images, batch_size))
        return np.concatenate(batches or [np.empty((0, features.output_shape[-1]), "float32")])

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As Keras's `compile`, with defaults for fine-tuning.

        Args:
            optimizer: Defaults to AdamW at the rates that suit the checkpoint, faster in the
                head and slower in the lower blocks. It warms up and decays over each `fit`.
            loss: Defaults to softmax cross-entropy on integer or one-hot labels, or to the
                sigmoid one with `multi_label`. A loss given by name is applied to logits; a
                loss object needs `from_logits=True`.
            loss_weights: As in Keras.
            metrics: Defaults to accuracy. Keras's classification metrics are given
                probabilities, and the labels in the form that each expects.
            *args: As in Keras.
            **kwargs: As in Keras.

        Example:
            >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=1)
            >>> model.compile(loss="sparse_categorical_crossentropy")
            >>> model.loss.get_config()["from_logits"]
            True
        """
        with replicas.scope(self):
            if self.num_classes:
                head = (self.num_classes, self.config.multi_label)
                loss = objectives.for_logits(loss, *head)
                if (weighted := kwargs.get("weighted_metrics")) is not None:
                    kwargs["weighted_metrics"] = measures.for_logits(weighted, *head)
                elif metrics is None and objectives.activation_of(loss):
                    metrics = ["accuracy"]
                metrics = measures.for_logits(metrics, *head)
            if optimizer is None:
                optimizer = annealing.AnnealedAdamW(**fine_tuning_rates(self.config))
        super().compile(optimizer, loss, loss_weights, metrics, *args, **kwargs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        guards.check_batch(self.config, inputs)
        enclosing.check(self)
        return super().__call__(inputs, *args, **kwargs)

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        """As Keras's. This is how JAX's loops call a model."""
        guards.check_batch(self.config, args[2] if args[2:] else None)
        return super().stateless_call(*args, **kwargs)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Keras's `fit`, but first checks the images and the labels."""
        names = list(inspect.signature(keras.Model.fit).parameters)[3:]
        kwargs = dict(zip(names, args, strict=False), **kwargs)
        guards.check_trainable(self)
        if self.config.multi_label and kwargs.get("class_weight"):
            raise ValueError(
                "Keras's `class_weight` reads one label for each image. For several, compile with "
                '`loss=keras_vit.training.CrossEntropy("sigmoid", class_weights=...)`.'
            )
        validation = kwargs.get("validation_data")
        if isinstance(validation, list | tuple):
            guards.checked_data(self, *validation[:2])
        elif validation is not None:
            kwargs["validation_data"] = guards.checked_data(self, validation)
        x = guards.checked_data(self, x, y)
        with annealing.over_one_fit(self, kwargs.pop("callbacks", None)) as callbacks:
            return super().fit(x, y, callbacks=callbacks, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Keras's `evaluate`, but first checks the images and the labels."""
        return super().evaluate(guards.checked_data(self, x, y), y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As Keras's `predict`, but first checks the images."""
        return super().predict(guards.checked_images(self, x), *args, **kwargs)

    def quantize(self, mode: str | None = None, config: Any = None, **kwargs: Any) -> Any:
        """As Keras's `quantize`, in place. The result saves and loads, but cannot be changed.

        Example:
            >>> model = keras_vit.ViT(image_size=32, patch_size=8, hidden_dim=24, num_layers=1)
            >>> report = model.quantize("int8")  # doctest: +SKIP
        """
        call = quantization.record(mode, config, kwargs)
        with quantization.quietly():
            report = super().quantize(mode, config=config, **kwargs)
        self._quantized += (json.dumps(call),)
        _feature_models.pop(self, None)
        return report

    def get_config(self) -> dict[str, Any]:
        options = {"name": self.name, "dtype": self.dtype_policy.name, "trainable": self.trainable}
        frozen = [] if self._quantized else weights.frozen(self)
        state = {"frozen": frozen, "quantized": list(map(json.loads, self._quantized))}
        return versions.stamped(options | state | self.config.to_dict())

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = versions.current(config, "The saved model")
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


_KERAS_ARGUMENTS = ("name", "dtype", "trainable")
_FREEZING = ("lora_rank", "frozen_blocks")
_HEAD_ARGUMENTS = ("num_classes", "class_names", "pre_logits_dim")


def feature_model(model: ImageModel) -> keras.Model:
    """Returns the model without its head. The two share their weights."""
    if model not in _feature_models:
        _feature_models[model] = keras.Model(model.input, model.get_layer("pooling").output)
    return _feature_models[model]
