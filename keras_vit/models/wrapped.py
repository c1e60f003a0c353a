"""Any Keras image classifier, given the interface that runs and evaluations work with."""

from typing import Any

import keras

from keras_vit.config import (
    WrappedConfig,
    config_of,
    create,
    fields_of,
    headless,
    register,
)
from keras_vit.layers import Pooling, TargetScale
from keras_vit.models.base import ImageModel, feature_model, head_of, policy_for
from keras_vit.models.keras_stems import check_takes_pixels
from keras_vit.tasks import task_of


@register
class Wrapped(ImageModel):
    """A head on a Keras model that takes pixels from 0 to 255 and returns features."""

    _config_class = WrappedConfig

    def __init__(
        self, *, name: str = "wrapped", dtype: Any = None, trainable: bool = True, **settings: Any
    ) -> None:
        config = create(WrappedConfig, settings)
        images = keras.Input(config.input_shape, dtype="float32", name="images")
        features = Pooling("average", name="pooling", dtype="float32")(config.stem(images))
        head = task_of(config).head(config, policy_for(config, dtype))
        super().__init__(config, images, features, head, name, dtype, trainable)


def without_head(model: keras.Model) -> keras.Model:
    """Returns a model of what the last dense layer reads. It shares the model's weights.

    A model that does not end in a dense layer is taken to return features already.
    """
    if isinstance(model, ImageModel) and len(head_of(model)) < 2:
        return feature_model(model)
    ending = (keras.layers.Activation, keras.layers.Softmax, TargetScale)
    last = next(layer for layer in reversed(model.layers) if not isinstance(layer, ending))
    if not isinstance(last, keras.layers.Dense):
        return model
    return keras.Model(model.inputs[0], last.input, name=f"{model.name}_features")


def as_image_model(model: keras.Model) -> ImageModel:
    """Returns one of our models as it is, and any other without its head, ready for a new one."""
    if isinstance(model, ImageModel):
        return model
    check_takes_pixels(model)
    config = headless(config_of(model)).replace(crop_fraction=None)
    return Wrapped(stem=without_head(model), **fields_of(config))
