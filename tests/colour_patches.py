"""A real TFDS data set that needs no download. Importing this registers it."""

import numpy as np
import tensorflow_datasets as tfds

from tests.helpers import COLOURS


class ColourPatches(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(encoding_format="jpeg"),
            "mask": tfds.features.Image(),
            "colour": tfds.features.ClassLabel(names=list(COLOURS)),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("picture", "colour"),
        )

    def _split_generators(self, manager):
        return {"train": self._generate_examples(20), "test": self._generate_examples(5)}

    def _generate_examples(self, count):
        for name, colour in COLOURS.items():
            for index in range(count):
                picture = np.full((20 + index, 30, 3), colour, "uint8") + np.uint8(index)
                yield f"{name}{index}", {"picture": picture, "mask": picture, "colour": name}
