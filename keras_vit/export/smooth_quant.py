"""SmoothQuant (arXiv 2211.10438): moves the outliers of a norm's output into the next weights.

As in its paper, only norms are smoothed, and the factors are folded into them, so the graph
gains no operation. NNCF's own smoothing also takes in the GELUs, which adds to ViT-B/16's error.
"""

import collections
from typing import Any

import numpy as np

from keras_vit.export import libraries, runtimes


def smooth(model: Any, pixels: np.ndarray) -> None:
    """Changes an ONNX model's weights in place. In floats, it computes the same as before.

    No two of its nodes may share a weight.
    """
    arrays = libraries.load("onnx.numpy_helper")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    readers = collections.defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)

    # For each norm that only dense layers read: its scale and offset, and their kernels.
    groups = {}
    for node in (node for node in model.graph.node if node.op_type == "LayerNormalization"):
        own, following = node.input[1:], readers[node.output[0]]
        kernels = [dense.input[1] for dense in following if dense.op_type == "MatMul"]
        if kernels and len(kernels) == len(following) and stored.keys() >= set(kernels):
            groups[node.output[0]] = own, kernels

    def scale(name: str, factors: np.ndarray) -> None:
        stored[name].CopyFrom(arrays.from_array(arrays.to_array(stored[name]) * factors, name))

    for name, peaks in _peaks(model, list(groups), pixels).items():
        own, kernels = groups[name]
        rows = np.max([np.abs(arrays.to_array(stored[k])).max(axis=1) for k in kernels], axis=0)
        factors = np.sqrt(np.maximum(peaks, 1e-5) / np.maximum(rows, 1e-5))
        for weight in own:
            scale(weight, 1 / factors)
        for kernel in kernels:
            scale(kernel, factors[:, None])


def _peaks(model: Any, tensors: list[str], pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the largest magnitude that each channel of these tensors reaches."""
    if not tensors:
        return {}
    session = runtimes.session(runtimes.with_outputs(model, tensors))
    peaks = dict.fromkeys(tensors, np.zeros((), "float32"))
    for image in pixels:
        for name, x in zip(tensors, session.run(tensors, {"images": image[None]}), strict=True):
            peaks[name] = np.maximum(peaks[name], np.abs(x).reshape(-1, x.shape[-1]).max(axis=0))
    return peaks
