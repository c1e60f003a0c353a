"""Big Transfer, the paper's ResNet baseline."""

from typing import Any

import keras

from keras_vit.config import BiTConfig, create, register, resnet_of
from keras_vit.layers import Pooling, ResNet
from keras_vit.models.base import ImageModel, dense_inputs, policy_for
from keras_vit.models.parts import normalization_layer
from keras_vit.tasks import task_of


@register
class BiT(ImageModel):
    """A pre-activation ResNet with GroupNorm and standardised weights (arXiv 1912.11370).

    It loads, trains, classifies and saves as `ViT` does.

    Args:
        name: The model's name.
        dtype: Its precision, such as "mixed_bfloat16". Defaults to Keras's global policy.
        **settings: The fields of `BiTConfig`. The defaults give R50x1.

    Example:
        >>> BiT(depths=(1, 1), width=32, image_size=32, num_classes=10).output_shape
        (None, 10)
    """

    _config_class = BiTConfig
    config: BiTConfig

    def __init__(
        self, *, name: str = "bit", dtype: Any = None, trainable: bool = True, **settings: Any
    ) -> None:
        config = create(BiTConfig, settings)

        policy = policy_for(config, dtype)
        images = keras.Input(config.input_shape, dtype="float32", name="images")
        pixels = normalization_layer(config, policy)(images)
        maps = ResNet(resnet_of(config), preactivation=True, name="resnet", dtype=policy)(pixels)
        features = Pooling("average", name="pooling", dtype="float32")(maps)
        task = task_of(config)
        head = task.head(config, policy)
        spatial = dense_inputs(pixels, [maps], None) if task.is_dense else {}
        super().__init__(config, images, features, head, name, dtype, trainable, **spatial)
