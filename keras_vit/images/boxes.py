"""The geometry of boxes.

A box is a row that begins with x1, y1, x2 and y2, as fractions of its image's width and height,
and its class. A true box ends with 1 if it is to be ignored, as COCO's crowds are, and a predicted
one with its score.
"""

from typing import Any

import numpy as np

LEAST_VISIBLE = 0.5  # A box of which a crop or a tile shows a smaller share is ignored there.


def area(boxes: Any) -> Any:
    """Takes an array or a tensor."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def iou(first: np.ndarray, second: np.ndarray, is_crowd: Any = False) -> np.ndarray:
    """Returns `(first, second)`. With a crowd, it is the share of the first box that lies in it."""
    first, second = first[:, None, :4].astype("float64"), second[None, :, :4].astype("float64")
    ends = np.minimum(first[..., 2:], second[..., 2:])
    shared = np.maximum(ends - np.maximum(first[..., :2], second[..., :2]), 0).prod(axis=-1)
    union = np.where(is_crowd, area(first), area(first) + area(second) - shared)
    return shared / np.maximum(union, 1e-30)


def scale_of(size: Any) -> np.ndarray:
    """Returns what turns fractions into the pixels of an image of this height and width."""
    return np.array([size[1], size[0], size[1], size[0]], "float64")


def from_corner_and_size(boxes: np.ndarray) -> np.ndarray:
    """Takes left, top, width and height."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def from_centre_and_size(boxes: np.ndarray) -> np.ndarray:
    """Takes the centre's x and y, the width and the height."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def upright(corners: np.ndarray, orientation: int) -> np.ndarray:
    """Moves boxes as `pictures.upright` moves the pixels."""
    x1, y1, x2, y2 = corners.T
    if orientation in (5, 6, 7, 8):
        x1, y1, x2, y2 = y1, x1, y2, x2
    if orientation in (2, 3, 6, 7):
        x1, x2 = 1 - x2, 1 - x1
    if orientation in (3, 4, 7, 8):
        y1, y2 = 1 - y2, 1 - y1
    return np.stack([x1, y1, x2, y2], axis=1)
