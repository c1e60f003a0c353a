"""What the heads that read every patch share."""

from collections.abc import Sequence

from keras import ops

from keras_vit.backend import Tensor
from keras_vit.layers.common import Grid, count_patches, rows_and_columns


def joined(maps: Sequence[Tensor], grid: Grid, num_prefix_tokens: int) -> Tensor:
    """Returns blocks' tokens, or feature maps, as one `(batch, rows, columns, channels)`."""
    parts = []
    for x in maps:
        if len(x.shape) == 3:
            rows, columns = rows_and_columns(grid, count_patches(x.shape, num_prefix_tokens))
            x = ops.reshape(x[:, num_prefix_tokens:], (-1, rows, columns, x.shape[-1]))
        parts.append(standardised(x))
    return ops.concatenate(parts, axis=-1)


def grid_shape(maps: Sequence[Tensor], grid: Grid) -> tuple[int | None, ...]:
    """Returns the rows and columns of what `joined` makes of symbolic tensors."""
    if isinstance(grid, list | tuple):
        return tuple(grid)
    return tuple((maps[0] if grid is None else grid).shape[1:3])


def standardised(x: Tensor) -> Tensor:
    """LayerNorm without weights. Blocks differ in scale by a factor of hundreds."""
    x = ops.cast(x, "float32")
    x = x - ops.mean(x, axis=-1, keepdims=True)
    return x * ops.rsqrt(ops.mean(ops.square(x), axis=-1, keepdims=True) + 1e-6)


def unfolded(patches: Tensor, cells: int) -> Tensor:
    """Divides each patch's channels among `cells` by `cells` places."""
    _, rows, columns, _ = ops.shape(patches)
    width = patches.shape[-1] // cells**2
    x = ops.reshape(patches, (-1, rows, columns, cells, cells * width))
    return ops.reshape(
        ops.transpose(x, (0, 1, 3, 2, 4)), (-1, rows * cells, columns * cells, width)
    )
