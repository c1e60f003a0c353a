"""Runs each format. A runner maps a batch of images to the outputs, or to the features."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.backend import tensorflow
from keras_vit.export import libraries

Runner = Callable[[np.ndarray], np.ndarray]
POOLED = "pooled"  # The second output of LiteRT and SavedModel, which sorts after the first.


def onnx_runtime(path: Path, tensor: str, is_inner: bool = False) -> Runner:
    """Returns a runner for a tensor, which `is_inner` if it is not the graph's output."""
    opened = session(_with_output(path, tensor) if is_inner else path)
    return lambda images: opened.run([tensor], {"images": images})[0]


def session(source: Path | bytes) -> Any:
    """Opens an ONNX model in ONNX Runtime, on the CPU."""
    libraries.require("onnxruntime")
    runtime = libraries.load("onnxruntime")
    return runtime.InferenceSession(source, providers=["CPUExecutionProvider"])


def openvino(path: Path, tensor: str, is_inner: bool = False, is_exact: bool = False) -> Runner:
    """As `onnx_runtime`. Unless it `is_exact`, it takes bfloat16 where the CPU has that."""
    core = libraries.load("openvino").Core()
    model = core.read_model(_with_output(path, tensor) if is_inner else path)
    options = {"INFERENCE_PRECISION_HINT": "f32"} if is_exact else {}
    compiled = core.compile_model(model, "CPU", options)
    return _one_at_a_time(lambda images: compiled(images)[tensor])


def _one_at_a_time(run: Runner) -> Runner:
    """OpenVINO and LiteRT keep one set of buffers, which a server's threads must not share."""
    lock = threading.Lock()

    def locked(images: np.ndarray) -> np.ndarray:
        with lock:
            return run(images)

    return locked


def _with_output(path: Path, tensor: str) -> bytes:
    libraries.require("onnx")
    return with_outputs(libraries.load("onnx").load(path), [tensor])


def with_outputs(model: Any, tensors: list[str]) -> bytes:
    """Returns an ONNX model's bytes, with these inner tensors among its outputs."""
    for name in tensors:
        model.graph.output.add(name=name).type.tensor_type.elem_type = 1  # float32
    content = model.SerializeToString()
    del model.graph.output[-len(tensors) :]
    return content


def litert(path: Path, tensor: str) -> Runner:
    """Returns a runner for one of the signature's outputs."""
    libraries.require("ai_edge_litert")
    module = libraries.load("ai_edge_litert.interpreter")
    options = {"model_content": path.read_bytes(), "num_threads": os.cpu_count()}
    signature = module.Interpreter(**options).get_signature_runner()
    return _one_at_a_time(lambda images: signature(images=images)[tensor])


def saved_model(path: Path, tensor: str) -> Runner:
    """Returns a runner for one of the endpoint's outputs."""
    loaded = tensorflow().saved_model.load(path)
    return lambda images: loaded.serve(images)[tensor].numpy()
