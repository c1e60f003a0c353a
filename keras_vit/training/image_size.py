"""The size at which a checkpoint sees a data set's images, where the user has chosen none."""

import contextlib
import itertools

import numpy as np

from keras_vit.checkpoints import WITH_TEXT
from keras_vit.config import POSITIONS, ModelConfig, ViTConfig, feature_stride
from keras_vit.data import Boxes, Dataset, even_spread, tiles
from keras_vit.images import as_pixels
from keras_vit.inference import UNREADABLE
from keras_vit.tasks import task_of

_MAX_ASPECT_RATIO = 2
_MEASURED = 32  # Images.
_MOST_PATCHES = 32  # On a side, for boxes. Attention is then a third of the arithmetic.
_ANOMALY_PATCHES = 24  # On a side.
_LEAST_HALVED = 10  # Patches on a side. With fewer, too little would be left of an image.


def for_masks(config: ModelConfig, dataset: Dataset) -> tuple[int, int]:
    """Returns the checkpoint's size on the shorter side, at the aspect ratio of the masks."""
    # Include the validation split, so that every fold chooses the same size.
    others = [dataset.validation.targets] if dataset.validation else []
    if _has_one_size(config) or not (usual := dataset.targets.usual_size(others)):
        return config.image_size
    aspect = np.minimum(np.array(usual) / min(usual), _MAX_ASPECT_RATIO)
    return _in_whole_patches(config, aspect * min(config.image_size))


def for_boxes(config: ModelConfig, dataset: Dataset) -> tuple[int, int]:
    """Returns the images' shape, at the checkpoint's area or more, as the small boxes need."""
    first, *others = (split.targets for split in dataset.division.given.values())  # For any fold.
    targets = first.followed_by(others)
    if (
        _has_one_size(config)
        or not isinstance(targets, Boxes)
        or not (usual := targets.usual_size())
    ):
        return config.image_size
    stride = feature_stride(config)
    needed = tiles.WANTED_SIDE * stride / tiles.small_side(targets)
    return _shaped(config, min(needed, _MOST_PATCHES * min(stride, 16)), usual[1] / usual[0])


def for_whole_images(config: ModelConfig, dataset: Dataset) -> tuple[int, int]:
    """Returns the checkpoint's area, and so its speed, at the aspect ratio of the images."""
    if not _can_be_resized(config):
        return config.image_size
    return _shaped(config, 0, np.exp(_log_aspect_ratio(dataset)))


def for_anomalies(config: ModelConfig, dataset: Dataset) -> tuple[int, int]:
    """Returns the images' shape, with enough patches for a small defect to fill one."""
    if _has_one_size(config):
        return config.image_size
    side = _ANOMALY_PATCHES * min(feature_stride(config), 16)
    return _shaped(config, side, np.exp(_log_aspect_ratio(dataset)))


def _shaped(config: ModelConfig, side: float, aspect_ratio: float) -> tuple[int, int]:
    """Returns a size with the area of a square of this side, or the checkpoint's if larger."""
    side = max(side, np.prod(config.image_size) ** 0.5)
    stretch = np.clip(aspect_ratio, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO) ** 0.5
    return _in_whole_patches(config, np.array([side / stretch, side * stretch]))


def small_first(config: ModelConfig) -> tuple[tuple[int, int], ...]:
    """Returns the default curriculum: half of each side, for a checkpoint that tolerates it."""
    if not _can_be_resized(config) or not config.source or task_of(config).is_dense:
        return ()
    assert isinstance(config, ViTConfig)
    if config.merge_tokens or min(config.grid) < _LEAST_HALVED:
        return ()
    return (_in_whole_patches(config, np.array(config.image_size) / 2),)


def _can_be_resized(config: ModelConfig) -> bool:
    """SigLIP and CLIP lose much of their accuracy away from the size at which they learned."""
    is_plain = isinstance(config, ViTConfig) and config.stem is None
    return is_plain and not _has_one_size(config) and config.family not in WITH_TEXT


def _log_aspect_ratio(dataset: Dataset) -> float:
    """Returns the mean, so that a mix of portrait and landscape photos comes out near a square."""
    given = dataset.division.given  # These are the same for every fold, and for an audit.
    images = next(iter(given.values())).images
    sources = images.undecoded()
    if isinstance(sources, list):
        sources = [sources[index] for index in even_spread(len(sources), _MEASURED)]
    ratios = []
    for source in itertools.islice(sources, _MEASURED):
        with contextlib.suppress(*UNREADABLE):  # The run names such a file when it reads it.
            is_array = isinstance(source, np.ndarray)
            pixels = source if is_array else as_pixels(source, check=False, least=64)
            ratios.append(pixels.shape[1] / pixels.shape[0])
    return float(np.log(ratios or [1]).mean())


def _has_one_size(config: ModelConfig) -> bool:
    return isinstance(config, ViTConfig) and bool(POSITIONS[config.positions].why_one_size)


def _in_whole_patches(config: ModelConfig, size: np.ndarray) -> tuple[int, int]:
    stride = feature_stride(config) if isinstance(config, ViTConfig) else 32
    height, width = np.maximum(np.round(size / stride), 1) * stride
    return int(height), int(width)
