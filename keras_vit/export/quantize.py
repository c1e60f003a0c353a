"""Makes an ONNX file's dense layers compute in 8-bit integers.

Weights use only 7 bits. Without VNNI a CPU's sums of 8-bit products would overflow, and a file
must be right on every CPU.
"""

import collections
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.export import libraries, runtimes

# These take little of the time, so they stay exact.
_IN_FLOAT = [".*/embedding/.*", ".*/merging/.*", ".*/head/.*"]


def smoothed(path: Path, pixels: np.ndarray) -> Any:
    """Returns the ONNX model with its norms' outliers moved into the weights that follow."""
    model = libraries.load("onnx").load(path)
    _unshare_weights(model.graph)
    _smooth(model, pixels)
    return model


def _smooth(model: Any, pixels: np.ndarray) -> None:
    """Applies SmoothQuant (arXiv 2211.10438) in place. No two nodes may share a weight.

    As in its paper, only norms are smoothed, and the factors are folded into them, so the graph
    gains no operation and computes the same in floats. NNCF's own smoothing also covers the GELUs,
    which adds to ViT-B/16's error.
    """
    arrays = libraries.load("onnx.numpy_helper")
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    consumers = collections.defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            consumers[name].append(node)

    # For each norm that only dense layers read: its scale and offset, and their kernels.
    groups = {}
    for node in (node for node in model.graph.node if node.op_type == "LayerNormalization"):
        following = consumers[node.output[0]]
        kernels = [dense.input[1] for dense in following if dense.op_type == "MatMul"]
        if kernels and len(kernels) == len(following) and stored.keys() >= set(kernels):
            groups[node.output[0]] = node.input[1:], kernels

    def scale(name: str, factors: np.ndarray) -> None:
        stored[name].CopyFrom(arrays.from_array(arrays.to_array(stored[name]) * factors, name))

    for name, peaks in _peaks(model, list(groups), pixels).items():
        norm_weights, kernels = groups[name]
        row_peaks = [np.abs(arrays.to_array(stored[k])).max(axis=1) for k in kernels]
        weight_peaks = np.max(row_peaks, axis=0)
        factors = np.sqrt(np.maximum(peaks, 1e-5) / np.maximum(weight_peaks, 1e-5))
        for weight in norm_weights:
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


def dynamically(path: Path, keeps_head: bool) -> None:
    """Dynamic quantisation, in place: each activation's range is measured at run time."""
    libraries.load("onnxruntime")
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    if keeps_head:
        options["nodes_to_exclude"] = _head(libraries.load("onnx").load(path).graph)
    libraries.load("onnxruntime.quantization").quantize_dynamic(path, path, **options)


def calibrated(model: Any, pixels: np.ndarray, keeps_head: bool) -> Any:
    """Static quantisation: returns the model with activation ranges fixed by these images."""
    libraries.load("onnxruntime")  # NNCF calibrates with it, so its telemetry must be off too.
    nncf = libraries.load("nncf")
    nncf.disable_logging()
    stored = {tensor.name for tensor in model.graph.initializer}
    matmuls = (node for node in model.graph.node if node.op_type == "MatMul")
    # A product without a stored kernel is one of attention's.
    in_float = [node.name for node in matmuls if node.input[1] not in stored]
    in_float += _head(model.graph) if keeps_head else []
    quantized = nncf.quantize(
        model,
        nncf.Dataset([{"images": image[None]} for image in pixels]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(pixels),
        ignored_scope=nncf.IgnoredScope(names=in_float, patterns=_IN_FLOAT, validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),  # Turned off.
            overflow_fix=nncf.OverflowFix.ENABLE,
        ),
    )
    _make_activations_unsigned(quantized.graph)
    return quantized


def _head(graph: Any) -> list[str]:
    """Names the nodes of our head, and the last matrix product before each output."""
    names = [node.name for node in graph.node if "/head/" in node.name]
    wanted = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if wanted.isdisjoint(node.output) or node.op_type == "Shape":
            continue
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            names.append(node.name)
        else:
            wanted.update(node.input)
    return names


def _unshare_weights(graph: Any) -> None:
    """Copies each shared tensor, since smoothing and bias correction change each use apart."""
    stored, seen = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in stored and name in seen:
                copy = graph.initializer.add()
                copy.CopyFrom(stored[name])
                copy.name = node.input[index] = f"{node.name}/input_{index}"
            seen.add(name)


def _make_activations_unsigned(graph: Any) -> None:
    """ONNX Runtime goes back to floats for a signed tensor that several layers read."""
    arrays = libraries.load("onnx.numpy_helper")
    zero_points = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in zero_points):
        zero_point = arrays.to_array(tensor)
        if zero_point.dtype == np.int8:
            unsigned = (zero_point.astype(int) + 128).astype("uint8")
            tensor.CopyFrom(arrays.from_array(unsigned, tensor.name))
    del graph.value_info[:]  # It has the old types, and a runtime infers them anyway.
