"""Real TFDS data sets that need no download. Importing this registers them."""

import numpy as np
import tensorflow_datasets as tfds

from tests.helpers import COLOURS
from tests.objects import objects
from tests.scenes import scenes


class Trimaps(tfds.core.GeneratorBasedBuilder):
    """Its masks are stored as those of `oxford_iiit_pet` are, with values from 1 to 3."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "segmentation_mask": tfds.features.Image(shape=(None, None, 1), use_colormap=True),
            "label": tfds.features.ClassLabel(names=["a", "b"]),
            "weight": tfds.features.Scalar(np.float32),
            "pose": tfds.features.Tensor(shape=(2,), dtype=np.int64),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(12), "test": self._generate_examples(3)}

    def _generate_examples(self, count):
        for index in range(count):
            [image], [mask] = scenes(1, (16, 20 + index), seed=index)
            numbers = {"label": index % 2, "weight": index / 2, "pose": [index, -index]}
            yield index, {"image": image, "segmentation_mask": mask[..., None] + 1, **numbers}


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


class Rectangles(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        each = {"bbox": tfds.features.BBoxFeature(), "is_crowd": np.bool_}
        each["label"] = tfds.features.ClassLabel(names=list(COLOURS))
        features = {"image": tfds.features.Image(), "objects": tfds.features.Sequence(each)}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples(True), "test": self._generate_examples(False)}

    def _generate_examples(self, has_labels):
        for index, (image, rows) in enumerate(zip(*objects(12, seed=has_labels), strict=True)):
            found = []
            for x1, y1, x2, y2, label in rows if has_labels else ():
                box = tfds.features.BBox(y1 / 48, x1 / 64, y2 / 48, x2 / 64)
                found.append({"bbox": box, "label": label, "is_crowd": index == 0})
            yield index, {"image": image, "objects": found}
