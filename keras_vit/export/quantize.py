"""Makes an ONNX file's dense layers compute in 8-bit integers.

Weights keep to 7 bits. Without VNNI a CPU's sums of 8-bit products would overflow, and a file
must be right on every CPU.
"""

from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.export import libraries, smooth_quant

# These take little of the time, so they stay exact.
_IN_FLOAT = [".*/embedding/.*", ".*/merging/.*", ".*/head/.*"]


def smoothed(path: Path, pixels: np.ndarray) -> Any:
    """Returns the ONNX model with its norms' outliers moved into the weights that follow."""
    model = libraries.load("onnx").load(path)
    _unshare_weights(model.graph)
    smooth_quant.smooth(model, pixels)
    return model


def as_they_come(path: Path, keeps_head: bool) -> None:
    """Quantises in place. Each activation's range is measured when the file runs."""
    libraries.load("onnxruntime")
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    if keeps_head:
        options["nodes_to_exclude"] = _head(libraries.load("onnx").load(path).graph)
    libraries.load("onnxruntime.quantization").quantize_dynamic(path, path, **options)


def calibrated(model: Any, pixels: np.ndarray, keeps_head: bool) -> Any:
    """Returns the ONNX model with each activation's range fixed by these images."""
    libraries.load("onnxruntime")  # NNCF calibrates with it, so its telemetry must be off too.
    nncf = libraries.load("nncf")
    nncf.disable_logging()
    stored = {tensor.name for tensor in model.graph.initializer}
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    exact = [node.name for node in products if node.input[1] not in stored]  # Attention's own.
    exact += _head(model.graph) if keeps_head else []
    quantized = nncf.quantize(
        model,
        nncf.Dataset([{"images": image[None]} for image in pixels]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(pixels),
        ignored_scope=nncf.IgnoredScope(names=exact, patterns=_IN_FLOAT, validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),  # It is done.
            overflow_fix=nncf.OverflowFix.ENABLE,
        ),
    )
    _make_activations_unsigned(quantized.graph)
    return quantized


def _head(graph: Any) -> list[str]:
    """Names the nodes of our head, and of a user's the last product before each output."""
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
    """The converter stores equal tensors once, but smoothing and new biases change each alone."""
    stored, seen = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in stored and name in seen:
                own = graph.initializer.add()
                own.CopyFrom(stored[name])
                own.name = node.input[index] = f"{node.name}/input_{index}"
            seen.add(name)


def _make_activations_unsigned(graph: Any) -> None:
    """ONNX Runtime goes back to floats for a signed tensor that several layers read."""
    arrays = libraries.load("onnx.numpy_helper")
    zero_points = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in zero_points):
        if (zero := arrays.to_array(tensor)).dtype == np.int8:
            tensor.CopyFrom(
                arrays.from_array((zero.astype(int) + 128).astype("uint8"), tensor.name)
            )
    del graph.value_info[:]  # It has the old types, and a runtime infers them anyway.
