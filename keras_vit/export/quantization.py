"""Makes an ONNX file's dense layers compute in 8-bit integers."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.export import libraries

# How much of the activations' outliers SmoothQuant (arXiv 2211.10438) moves into the weights.
_SMOOTHING = 0.15


def as_they_come(path: Path) -> None:
    """Quantises in place. Each activation's range is measured when the file runs."""
    libraries.load("onnxruntime")
    # Without VNNI, a CPU's sums of 8-bit products overflow unless weights keep to 7 bits.
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    libraries.load("onnxruntime.quantization").quantize_dynamic(path, path, **options)


def calibrated(graph: Any, pixels: np.ndarray) -> Any:
    """Returns the graph with each activation's range fixed by these images."""
    libraries.load("onnxruntime")
    nncf = libraries.load("nncf")
    nncf.disable_logging()
    parameters = nncf.AdvancedQuantizationParameters(
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTHING),
        disable_bias_correction=True,
    )
    return nncf.quantize(
        graph,
        nncf.Dataset([{"images": image[None]} for image in pixels]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(pixels),
        ignored_scope=nncf.IgnoredScope(patterns=[".*/merging/.*", ".*/head/.*"], validate=False),
        advanced_parameters=parameters,
    )
