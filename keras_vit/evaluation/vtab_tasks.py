"""VTAB-1k's 19 tasks (arXiv 1910.04867): their data, splits, labels and augmentation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from keras_vit.backend import Tensor, graph_function, tf
from keras_vit.data import Classes, Dataset, FixedCrop, Flip, ImageStream, Split, StreamLabels, tfds

# A part of a TFDS split: its name, and the percentages at which the part starts and ends.
Portion = tuple[str, int, int]
Portions = tuple[Portion, Portion, Portion]  # Training, validation and test.

_OFFICIAL: Portions = (("train", 0, 100), ("validation", 0, 100), ("test", 0, 100))
_NORB: Portions = (("train", 0, 100), ("test", 0, 50), ("test", 50, 100))


def _held_out(percent: int, test: str = "test") -> Portions:
    return ("train", 0, percent), ("train", percent, 100), (test, 0, 100)


def _cut(first: int, second: int) -> Portions:
    return ("train", 0, first), ("train", first, second), ("train", second, 100)


def _bin(value: Tensor, edges: tuple[float, ...]) -> Tensor:
    """The index of the last edge that is strictly below the value."""
    return tf.math.count_nonzero(tf.constant(edges, value.dtype) < value) - 1


def _nearest_object(objects: Mapping[str, Tensor]) -> Tensor:
    return _bin(tf.reduce_min(objects["pixel_coords"][:, 2]), (0, 8, 8.5, 9, 9.5, 10, 100))


def _nearest_vehicle(objects: Mapping[str, Tensor]) -> Tensor:
    vehicles = tf.boolean_mask(objects["location"][:, 2], objects["type"] < 3)
    return _bin(tf.reduce_min(tf.concat([vehicles, [1000.0]], 0)), (-100, 8, 20, 999))


@dataclasses.dataclass(frozen=True)
class VTABTask:
    """One task. Its label is `derive` applied to the feature `key`."""

    group: str
    source: str
    classes: int
    parts: Portions = _OFFICIAL
    key: str = "label"
    derive: Callable[[Any], Tensor] | None = None
    crops: bool = True  # Not where the answer lies in what a crop would cut off or move,
    flips: bool = True  # or a mirror would change.

    @property
    def augment(self) -> list[Any]:
        """BiT's augmentation for this task, which the paper follows."""
        return [FixedCrop()] * self.crops + [Flip()] * self.flips

    def load(self, name: str, data_dir: tfds.Location) -> Dataset:
        """Opens 800 training and 200 validation images to train on, and the whole test split."""
        builder = tfds.find(self.source, data_dir)
        tfds.fetch(builder)
        named = (
            builder.info.features[self.key].names if self.derive is None else range(self.classes)
        )
        class_names = list(map(str, named))

        def split(*pieces: tuple[Portion, int | None]) -> Split:
            ranges, total = [], 0
            for (source, low, high), limit in pieces:
                size = builder.info.splits[source].num_examples
                start, stop = size * low // 100, size * high // 100
                stop = min(stop, start + (limit or size))
                ranges.append(f"{source}[{start}:{stop}]")
                total += stop - start
            records = tfds.read(builder, "+".join(ranges), "image", [self.key])
            records = records.map(graph_function(self._record))
            targets = Classes(StreamLabels(records, total), class_names)
            return Split(ImageStream(records, total), targets)

        train, validation, test = self.parts
        return Dataset(
            name, class_names, split((train, 800), (validation, 200)), None, split((test, None))
        )

    def _record(self, example: Mapping[str, Any]) -> dict[str, Tensor]:
        image, label = example["image"], example[self.key]
        if self.source.startswith("dsprites"):  # Its pixels are 0 and 1.
            image = 255 * tf.io.decode_png(image, channels=1)
        return {
            "image": image,
            "label": tf.cast(self.derive(label) if self.derive else label, tf.int64),
        }


def _clevr(classes: int, derive: Callable[[Any], Tensor]) -> VTABTask:
    parts = _held_out(90, test="validation")
    return VTABTask("structured", "clevr:3.*.*", classes, parts, "objects", derive, crops=False)


def _dsprites(key: str, values: int, crops: bool) -> VTABTask:
    source = ("structured", "dsprites:2.*.*", 16, _cut(80, 90))
    return VTABTask(*source, key, lambda label: label * 16 // values, crops=crops, flips=False)


VTAB_TASKS = {
    "caltech101": VTABTask("natural", "caltech101:3.*.*", 102, _held_out(90)),
    "cifar100": VTABTask("natural", "cifar100:3.*.*", 100, _held_out(90)),
    "dtd": VTABTask("natural", "dtd:3.*.*", 47),
    "flowers102": VTABTask("natural", "oxford_flowers102:2.*.*", 102),
    "pets": VTABTask("natural", "oxford_iiit_pet", 37, _held_out(80)),
    "sun397": VTABTask("natural", "sun397/tfds:4.*.*", 397),
    "svhn": VTABTask("natural", "svhn_cropped:3.*.*", 10, _held_out(90)),
    "camelyon": VTABTask("specialized", "patch_camelyon:2.*.*", 2),
    "eurosat": VTABTask("specialized", "eurosat/rgb:2.*.*", 10, _cut(60, 80)),
    "resisc45": VTABTask("specialized", "resisc45:3.*.*", 45, _cut(60, 80)),
    "retinopathy": VTABTask("specialized", "diabetic_retinopathy_detection/btgraham-300:3.*.*", 5),
    "clevr_count": _clevr(8, lambda objects: tf.size(objects["size"]) - 3),
    "clevr_distance": _clevr(6, _nearest_object),
    "dmlab": VTABTask("structured", "dmlab:2.0.1", 6, crops=False),
    "dsprites_location": _dsprites("label_x_position", 32, crops=False),
    "dsprites_orientation": _dsprites("label_orientation", 40, crops=True),
    "kitti_distance": VTABTask(
        "structured", "kitti:3.*.*", 4, key="objects", derive=_nearest_vehicle, crops=False
    ),
    "smallnorb_azimuth": VTABTask(
        "structured", "smallnorb:2.*.*", 18, _NORB, "label_azimuth", flips=False
    ),
    "smallnorb_elevation": VTABTask("structured", "smallnorb:2.*.*", 9, _NORB, "label_elevation"),
}
