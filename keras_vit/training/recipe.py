"""A training procedure as plain data, and the Keras objects that follow from it."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from keras_vit.backend import replicas
from keras_vit.checkpoints import USUAL_RATES
from keras_vit.config import Record, bounds, check_field, checks
from keras_vit.data import augmenter
from keras_vit.optimization import (
    DECAYS,
    AdamW,
    CrossEntropy,
    LayerwiseOptimizer,
    MomentumSGD,
    Muon,
    WarmupDecay,
)
from keras_vit.pretraining import MASK_TARGETS
from keras_vit.tasks import TASKS

_OPTIMIZERS: dict[str, type[LayerwiseOptimizer]] = {
    "adamw": AdamW,
    "sgd": MomentumSGD,
    "muon": Muon,
}

# These do not decide a result, so they may change when a run resumes.
MEMORY_FIELDS = ("device_batch_size", "rematerialize")
_SELF_SUPERVISED = ("masked", "autoencoder")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Record):
    """A training procedure. `get_recipe` returns the named ones, and `print` shows one.

    Args:
        preset: What to start from when `train` is given no model. `None` is a `ViT` that
            `architecture` describes.
        load_weights: Whether the preset's weights are loaded.
        image_size: The model's size, if it is not the preset's.
        architecture: Further arguments of the model, such as its dropout. Here
            `pre_logits_dim` may also be "hidden_dim", for whatever width the model has.
        epochs: The run's length in passes over the data,
        steps: or in updates. Overriding one of the two clears the other.
        batch_size: Images in an update.
        device_batch_size: The most images that a device computes at once. A larger batch is
            accumulated.
        rematerialize: Saves memory by computing a ViT's blocks again in the backward pass.
        optimizer: "adamw", "muon", or "sgd" with momentum 0.9.
        beta_2: The momentum of Adam's squared gradients.
        learning_rate: The peak learning rate. Several are each tried on a development split, and
            the best is then run on all the training data.
        dev_fraction: The share of the training data in that development split.
        warmup: Updates of linear warm-up or, below 1, their share of the run.
        decay: "cosine", "linear" or "constant".
        end_learning_rate: The learning rate at the last update.
        weight_decay: On kernels only, and multiplied by the learning rate as in AdamW.
        clip_norm: The limit on the global norm of the gradients.
        layer_decay: Each block's learning rate is this times that of the block above.
        head_rate: The multiple of `learning_rate` that the head and LoRA adapters get.
        averaging: The momentum of the Polyak average that is validated and saved.
        monitor: A validation metric that picks the epoch to keep: "loss", or one from the task's
            report such as "accuracy", "balanced_accuracy", "auc" or "mean_iou". By default the
            last epoch is kept, so that the validation score is unbiased.
        calibrate: Whether a temperature is fitted on the validation images and folded into the
            head. It changes the probabilities, and no predicted class.
        loss: "softmax", "sigmoid", "masked" for masked patch prediction, or "autoencoder" for a
            masked autoencoder.
        label_smoothing: The share of each label that is spread over all classes.
        balance_classes: Whether the loss makes up for classes with few images.
        probe_first: Whether a new head on trained weights is first fitted to the images' features.
            That gives a model after one pass, and fine-tuning goes on from it.
        linear_probe: Whether the run stops there. Only a dense task's decoder is then trained by
            the optimiser, for the recipe's epochs.
        mask_target: What a masked patch predicts; see `MaskedPatchModel`.
        mask_rate: The share of patches that is selected for prediction.
        decoder: Settings of a masked autoencoder's decoder; see `MaskedAutoencoder`.
        temperature: What a teacher's and its student's logits are divided by. With one, the loss
            is their divergence, and `train` needs a `teacher`.
        fixed_targets: Whether the teacher's logits are computed once for each whole image, and not
            for each crop and mixup that the student sees.
        augment: As for `data.prepare`.
        adapt_augment: Whether a run leaves out steps that would change its labels, such as a flip
            for the class "left". It holds until you set `augment`.
        curriculum: Smaller image sizes to pass through, in order, before the model's own.
        curriculum_fraction: The share of the epochs that those sizes divide among them.
        by_preset: Fields that change with the architecture, by the start of a preset's name. The
            entry "scratch" is for any other model whose weights are random.
        checkpoint_decides: Fields that the starting checkpoint decides, until you set them. It
            has its own "learning_rate", "head_rate" and "layer_decay", and a "curriculum" of half
            its size where that suits it. With "load_weights", a checkpoint that is given by its
            path keeps its weights.

    Example:
        >>> recipe = keras_vit.training.get_recipe("finetune", epochs=2, label_smoothing=0.1)
        >>> recipe.epochs, recipe.optimizer
        (2, 'adamw')
    """

    preset: str | None = "vit_b16"
    load_weights: bool = True
    image_size: tuple[int, int] | None = None
    architecture: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 32
    device_batch_size: int | None = None
    rematerialize: bool = False
    optimizer: str = "adamw"
    beta_2: float = 0.999
    learning_rate: float | tuple[float, ...] = 1e-3
    dev_fraction: float = 0.1
    warmup: float = 0
    decay: str = "cosine"
    end_learning_rate: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    layer_decay: float = 1.0
    head_rate: float = 1.0
    averaging: float | None = None
    monitor: str | None = None
    calibrate: bool = True
    loss: str = "softmax"
    label_smoothing: float = 0.0
    balance_classes: bool = False
    probe_first: bool = False
    linear_probe: bool = False
    mask_target: str = "mean_color"
    mask_rate: float = 0.5
    decoder: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    temperature: float | None = None
    fixed_targets: bool = False
    augment: Any = None
    adapt_augment: bool = False
    curriculum: tuple[tuple[int, int], ...] = ()
    curriculum_fraction: float = 0.5
    by_preset: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    checkpoint_decides: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "device_batch_size"):
            check_field(self, name, checks.integer, optional=True)
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("A recipe needs either `epochs` or `steps`, and not both.")
        for name in ("warmup", "end_learning_rate", "weight_decay"):
            check_field(self, name, checks.number, 0)
        fractions = ("dev_fraction", "label_smoothing", "mask_rate", "curriculum_fraction")
        for name in (*fractions, "beta_2"):
            check_field(self, name, checks.rate)
        flags = ("load_weights", "rematerialize", "balance_classes", "linear_probe")
        for name in (*flags, "fixed_targets", "adapt_augment", "calibrate", "probe_first"):
            check_field(self, name, checks.flag)
        check_field(self, "image_size", bounds.image_size, optional=True)
        check_field(self, "architecture", _mapping)
        if isinstance(self.preset, os.PathLike):
            object.__setattr__(self, "preset", os.fspath(self.preset))
        check_field(self, "by_preset", _mapping)
        check_field(self, "decoder", _mapping)
        check_field(self, "temperature", checks.positive, optional=True)
        check_field(self, "checkpoint_decides", _decided_fields)
        check_field(self, "batch_size", bounds.batch_size)
        check_field(self, "optimizer", checks.choice, _OPTIMIZERS)
        check_field(self, "learning_rate", _learning_rates)
        check_field(self, "decay", checks.choice, DECAYS)
        check_field(self, "clip_norm", checks.positive, optional=True)
        check_field(self, "layer_decay", checks.positive, 1)
        check_field(self, "head_rate", checks.positive)
        check_field(self, "averaging", checks.rate, optional=True)
        check_field(self, "monitor", _monitor, optional=True)
        check_field(self, "loss", checks.choice, ("softmax", "sigmoid", *_SELF_SUPERVISED))
        check_field(self, "mask_target", checks.choice, MASK_TARGETS)
        if self.augment is None or self.augment is True:
            object.__setattr__(self, "adapt_augment", True)
        check_field(self, "augment", lambda _, value: augmenter.parse(value))
        check_field(self, "curriculum", _sizes)
        needs_images = self.augment or self.curriculum or is_self_supervised(self)
        if self.linear_probe and (needs_images or isinstance(self.learning_rate, tuple)):
            raise ValueError(
                "A linear probe sees each image once, so it takes `augment=[]`, no curriculum, "
                'no masking and one learning rate. Start from the recipe "linear_probe".'
            )
        needs_labels = self.linear_probe or self.balance_classes or self.label_smoothing
        if self.temperature and (needs_labels or is_self_supervised(self)):
            raise ValueError(
                "A student learns from its teacher's logits alone, so it takes no `linear_probe`, "
                '`balance_classes`, `label_smoothing` or masking. Start from the recipe "distill".'
            )

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed. `architecture` is merged, not replaced."""
        if changes.get("epochs") or changes.get("steps"):
            changes = {"epochs": None, "steps": None} | changes
        if "augment" in changes:
            changes = {"adapt_augment": False} | changes
        if "architecture" in changes:
            added = _mapping("architecture", changes["architecture"])
            changes["architecture"] = {**self.architecture, **added}
        if "by_preset" not in changes:  # An explicit field wins over the presets' entries.
            changes["by_preset"] = {
                name: {key: value for key, value in fields.items() if key not in changes}
                for name, fields in self.by_preset.items()
            }
        still_undecided = tuple(name for name in self.checkpoint_decides if name not in changes)
        return super().replace(**{"checkpoint_decides": still_undecided} | changes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values, which the constructor takes back."""
        return super().to_dict() | {"augment": list(map(augmenter.describe, self.augment))}

    def __str__(self) -> str:
        return "\n".join(f"{key} = {json.dumps(value)}" for key, value in self.to_dict().items())

    @property
    def accumulation(self) -> int:
        """The fewest equal micro-batches that make up a batch and each fit the devices."""
        replicas.check_batch_size(self.batch_size)
        per_device = self.batch_size // replicas.count()
        fewest = math.ceil(per_device / (self.device_batch_size or per_device))
        return next(n for n in range(fewest, per_device + 1) if per_device % n == 0)

    def make_optimizer(self, steps: int) -> LayerwiseOptimizer:
        """Returns the optimiser, with its schedule, for a run of this many updates.

        Feed it batches of `batch_size // accumulation` images.
        """
        if isinstance(self.learning_rate, tuple):
            raise ValueError(
                f"This recipe sweeps the rates {self.learning_rate}. Choose one with "
                "`recipe.replace(learning_rate=...)`, or let `training.train` run the sweep."
            )
        warmup = int(self.warmup * steps if self.warmup < 1 else self.warmup)
        schedule = WarmupDecay(
            self.learning_rate, steps, warmup, self.decay, self.end_learning_rate
        )
        kind = _OPTIMIZERS[self.optimizer]
        options: dict[str, Any] = {"beta_2": self.beta_2} if issubclass(kind, AdamW) else {}
        return kind(
            schedule,
            **options,
            weight_decay=self.weight_decay,
            layer_decay=self.layer_decay,
            head_rate=self.head_rate,
            averaging=self.averaging,
            clip_norm=self.clip_norm,
            accumulation=self.accumulation,
        )

    def make_loss(self, class_weights: Any = None) -> CrossEntropy | None:
        """Returns the loss for labels. A model that masks patches has its own, and gets `None`."""
        if is_self_supervised(self):
            return None
        return CrossEntropy(self.loss, self.label_smoothing, class_weights)


def is_self_supervised(recipe: Recipe) -> bool:
    """Whether the recipe's `loss` is one that needs no labels."""
    return recipe.loss in _SELF_SUPERVISED


def checkpoint_rate_fields(recipe: Recipe) -> list[str]:
    """Names the learning-rate fields that are still left to the checkpoint's defaults."""
    usual = [name for name in USUAL_RATES if getattr(recipe, name) == USUAL_RATES[name]]
    return [name for name in usual if name in recipe.checkpoint_decides]


def for_preset(recipe: Recipe, preset: str | None, is_random: bool = False) -> Recipe:
    """Returns the recipe with its `by_preset` entry for that preset applied."""
    entries = [v for k, v in recipe.by_preset.items() if f"{preset}_".startswith(f"{k}_")]
    fallback = recipe.by_preset.get("scratch", {}) if is_random else {}
    fields = entries[0] if entries else fallback
    return recipe.replace(**fields, by_preset={})


def deciding_fields(recipe: Recipe) -> dict[str, Any]:
    """Returns the fields that decide a result."""
    resolved = ("checkpoint_decides", "adapt_augment")  # Into the rates and the steps themselves.
    return {
        key: value
        for key, value in recipe.to_dict().items()
        if key not in (*MEMORY_FIELDS, *resolved)
    }


def _monitor(name: str, value: Any) -> str:
    """Also accepts a name with "val_" in front, as Keras's callbacks spell it."""
    known = dict.fromkeys(key for task in TASKS.values() for key in ("loss", *task.monitors))
    bare = re.sub("^val(idation)?_", "", value.lower()) if isinstance(value, str) else value
    return checks.choice(name, bare, known)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"`{name}` must be a dict. Received {value!r}.")
    return {key: x.item() if isinstance(x, np.generic) else x for key, x in value.items()}


def _decided_fields(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"`{name}` must be a list of fields. Received {value!r}.")
    known = (*USUAL_RATES, "load_weights", "curriculum")
    return tuple(checks.choice(name, field, known) for field in value)


def _learning_rates(name: str, value: Any) -> float | tuple[float, ...]:
    given = value if isinstance(value, list | tuple) and value else [value]
    rates = tuple(checks.positive(name, rate) for rate in given)
    return rates if len(rates) > 1 else rates[0]


def _sizes(name: str, value: Any) -> tuple[tuple[int, int], ...]:
    if not isinstance(value, list | tuple | range | None):
        raise ValueError(f"`{name}` must be a list of image sizes. Received {value!r}.")
    return tuple(checks.pair(name, size) for size in value or ())
