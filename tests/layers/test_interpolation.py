import numpy as np
import pytest
import torch
from scipy import ndimage

from keras_vit.layers.interpolation import interpolation_matrix
from tests.helpers import close, numpy


def by_pytorch(grid, size, antialias):
    batch = torch.tensor(grid)[None, None]
    return torch.nn.functional.interpolate(batch, size, mode="bicubic", antialias=antialias)[0, 0]


REFERENCES = {
    "bicubic": lambda grid, size: by_pytorch(grid, size, False).numpy(),
    "bicubic_antialias": lambda grid, size: by_pytorch(grid, size, True).numpy(),
    "bilinear_corners": lambda grid, size: ndimage.zoom(grid, np.divide(size, grid.shape), order=1),
}


@pytest.mark.parametrize("method", REFERENCES)
@pytest.mark.parametrize("size", [(16, 12), (3, 2), (7, 5), (1, 9)])
@pytest.mark.slow_to_compile
def test_matrices_reproduce_each_librarys_resize(method, size):
    grid = np.random.default_rng(0).normal(size=(7, 5))
    rows, columns = (numpy(interpolation_matrix(grid.shape[i], size[i], method)) for i in (0, 1))
    close(rows @ grid @ columns.T, REFERENCES[method](grid, size))
