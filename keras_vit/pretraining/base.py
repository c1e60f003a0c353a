"""What the two self-supervised tasks share. Each trains a ViT inside a model of its own."""

import functools
from typing import TYPE_CHECKING, Any, TypeAlias

import keras
from keras import ops

from keras_vit.backend import Tensor, replicas
from keras_vit.config import ModelConfig, ViTConfig, check_unmerged, headless, versions
from keras_vit.data import Dataset
from keras_vit.models import ViT
from keras_vit.tasks import Task

if TYPE_CHECKING:  # As for `FitMethods`.
    _Model: TypeAlias = Any
else:
    _Model = object


class PretrainingTask(Task):
    """Labels go unused, and the model that holds the ViT brings the head and the loss."""

    has_labels = False
    own_loss: str  # The refusal of any other.

    def settings_for(self, dataset: Dataset) -> dict[str, Any]:
        return {"num_classes": 0, "pre_logits_dim": None}

    def objectives(self, config: ModelConfig, loss: Any, metrics: Any, weighted: Any) -> tuple:
        if loss is not None:
            raise ValueError(self.own_loss)
        return loss, metrics, weighted

    def recipe_changes(self, recipe: Any, dataset: Dataset) -> dict[str, Any]:
        if recipe.curriculum:
            raise ValueError("Masking patches needs one image size. Set `curriculum=[]`.")
        return {}


class AroundViT(_Model):
    """For a Keras model that trains a `ViT` in place, and leaves its pooling and its head alone."""

    def _hold(self, vit: ViT) -> None:
        # A function hides the ViT from Keras, which would ask for its head's gradients.
        self._get_vit = functools.partial(lambda model: model, vit)
        body = vit.layers[1 : vit.layers.index(vit.get_layer("pooling"))]
        self.encoder = {layer.name: layer for layer in body}

    @property
    def vit(self) -> ViT:
        """The model that is being trained."""
        return self._get_vit()

    @property
    def config(self) -> ViTConfig:
        """The ViT's settings without its head, as `data.prepare` reads them."""
        return headless(self.vit.config)

    def _config_with(self, **own: Any) -> dict[str, Any]:
        vit = keras.saving.serialize_keras_object(self.vit)
        vit.pop("compile_config", None)
        return versions.stamped({"vit": vit, "name": self.name} | own)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = versions.current(config, "The saved model")
        return cls(**{**config, "vit": keras.saving.deserialize_keras_object(config["vit"])})


def mean_loss(losses: Tensor, sample_weight: Tensor) -> Tensor:
    """Returns a batch's loss from each image's."""
    loss = ops.mean(losses if sample_weight is None else losses * sample_weight)
    return loss / replicas.count() if replicas.strategy() else loss  # Gradients are added.


def check_maskable(vit: ViT, subject: str) -> None:
    """Refuses a model whose patches cannot be hidden one by one."""
    if not isinstance(vit, ViT):
        raise ValueError(f"{subject} needs a ViT. Received {vit!r}.")
    check_unmerged(vit.config, subject)
    if vit.config.stem is not None:
        raise ValueError(
            "A hybrid's stem spreads each patch's pixels to its neighbours, so masking would "
            "hide nothing. Use a ViT without a stem."
        )
    if vit.config.variable_size:
        raise ValueError("Masking needs one size: use `reconfigure(variable_size=False)` first.")
