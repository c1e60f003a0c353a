"""What the two self-supervised models share. Each holds the ViT that it trains."""

import functools
from typing import TYPE_CHECKING, Any, TypeAlias

import keras
from keras import ops

from keras_vit.backend import Tensor, replicas
from keras_vit.config import ViTConfig, check_unmerged, headless, versions
from keras_vit.models import ViT
from keras_vit.tasks import Objectives

if TYPE_CHECKING:  # The mixin uses attributes of `keras.Model` without inheriting from it.
    _Model: TypeAlias = Any
else:
    _Model = object


class AroundViT(_Model):
    """A mixin for a model that trains a `ViT` in place, apart from its pooling and its head."""

    _has_own_loss = True
    _loss_advice: str  # The error message for any other loss.

    def _objectives(self, given: Objectives) -> Objectives:
        if given.loss is not None:
            raise ValueError(self._loss_advice)
        return given

    def _attach(self, vit: ViT) -> None:
        # Keras must track only the encoder, or it would expect gradients for the head too.
        # So the ViT itself is hidden in a function.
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

    def _config_with(self, **settings: Any) -> dict[str, Any]:
        vit = keras.saving.serialize_keras_object(self.vit)
        vit.pop("compile_config", None)
        return versions.stamped({"vit": vit, "name": self.name} | settings)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = versions.current(config, "The saved model")
        return cls(**{**config, "vit": keras.saving.deserialize_keras_object(config["vit"])})


def mean_loss(losses: Tensor, sample_weight: Tensor) -> Tensor:
    """Returns a batch's loss from each image's."""
    loss = ops.mean(losses if sample_weight is None else losses * sample_weight)
    # TensorFlow sums the replicas' gradients.
    return loss / replicas.count() if replicas.strategy() else loss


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
