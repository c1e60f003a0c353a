"""The loss of a dense detector: quality focal loss (arXiv 2006.04388) and generalised IoU."""

import keras
from keras import ops

from keras_vit.backend import Tensor
from keras_vit.config import register
from keras_vit.images import boxes
from keras_vit.layers import cell_centres

_CENTRE = 0.6  # An object's cells lie in an ellipse of this share of its sides,
_LEAST_RADIUS = 0.75  # or of this many cells, which always reaches one.
_OBJECT_WEIGHT = 8.0  # That an object's cells share, however many they are. Background has 1 each.
_BOX_WEIGHT = 5.0


@register
class BoxLoss(keras.losses.Loss):
    """Each image's loss for each of its objects. A cell's score learns the IoU of its own box."""

    def call(self, labels: Tensor, outputs: Tensor) -> Tensor:
        batch, rows, columns, width = ops.shape(outputs)
        centres, cell = cell_centres(rows, columns)
        centres, cells = ops.reshape(centres, (-1, 2)), ops.reshape(outputs, (batch, -1, width))
        predicted, logits = cells[..., :4], cells[..., 4:]
        classes = ops.cast(labels[..., 4:5] == ops.arange(width - 4, dtype="float32"), "float32")
        is_ignored = (
            ops.maximum(labels[..., 5:], 0) if labels.shape[-1] > 5 else 0 * labels[..., :1]
        )

        # (batch, objects, cells): each cell belongs to the nearest object that reaches it, if any.
        half_sides = (labels[:, :, None, 2:4] - labels[:, :, None, :2]) / 2
        offsets = ops.abs(centres - (labels[:, :, None, :2] + half_sides))
        radii = ops.maximum(_CENTRE * half_sides, _LEAST_RADIUS * cell)
        distances = ops.sum(ops.square(offsets / radii), axis=-1)
        distances = ops.where((labels[..., 4:5] >= 0) & (is_ignored == 0), distances, 2.0)
        indices = ops.cumsum(ops.ones_like(labels[..., :1], "int32"), axis=1) - 1
        is_nearest = indices == ops.cast(ops.argmin(distances, axis=1), "int32")[:, None]
        owns = ops.cast(is_nearest & (distances <= 1), "float32")
        shares = owns / ops.maximum(ops.sum(owns, axis=2, keepdims=True), 1.0)
        weights = _OBJECT_WEIGHT * ops.sum(shares, axis=1)

        # Picking by a product is exact on a GPU and a TPU only in full precision, so it is a sum.
        targets = ops.sum(owns[..., None] * labels[:, :, None, :4], axis=1)
        iou, generalised_iou = _overlaps(predicted, targets)
        box_loss = ops.sum(weights * (1 - generalised_iou), axis=1)

        is_positive = ops.einsum("boc,bok->bck", owns, classes)
        is_in_crowd = is_ignored * ops.cast(ops.all(offsets <= half_sides, axis=-1), "float32")
        is_skipped = (ops.einsum("boc,bok->bck", is_in_crowd, classes) > 0) & (is_positive == 0)
        quality = is_positive * ops.stop_gradient(iou)[..., None]
        focal = (ops.softplus(logits) - quality * logits) * ops.square(
            ops.sigmoid(logits) - quality
        )
        focal = ops.sum(ops.where(is_skipped, 0.0, focal), axis=-1)
        class_loss = ops.sum(focal * ops.where(weights > 0, weights, 1.0), axis=1)
        total_weight = ops.maximum(ops.sum(weights, axis=1), _OBJECT_WEIGHT)
        return (class_loss + _BOX_WEIGHT * box_loss) / total_weight


def _overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the IoU of each pair of boxes, and the generalised IoU (arXiv 1902.09630)."""
    low, high = ops.minimum(first, second), ops.maximum(first, second)
    inner, outer = ops.relu(low[..., 2:] - high[..., :2]), high[..., 2:] - low[..., :2]
    shared, hull = inner[..., 0] * inner[..., 1], outer[..., 0] * outer[..., 1] + 1e-12
    union = boxes.area(first) + boxes.area(second) - shared + 1e-12
    return shared / union, shared / union - (hull - union) / hull
