"""Runs each format. A runner maps a batch of images to the outputs, or to the features."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.backend import tensorflow
from keras_vit.export import libraries

# `tensors` is a name, or a list or a dict of names. A runner returns arrays in the same form.
Runner = Callable[[np.ndarray], Any]
POOLED = "pooled"  # The second output of LiteRT and SavedModel, which sorts after the first.


def onnx_runtime(path: Path, tensors: Any, is_inner: bool = False) -> Runner:
    """Returns a runner. The last tensor `is_inner` if it is none of the graph's outputs."""
    opened = session(_with_output(path, tensors) if is_inner else path)
    names = keras.tree.flatten(tensors)
    return lambda images: keras.tree.pack_sequence_as(
        tensors, opened.run(names, {"images": images})
    )


def session(source: Path | bytes) -> Any:
    """Opens an ONNX model in ONNX Runtime, on the CPU."""
    libraries.require("onnxruntime")
    runtime = libraries.load("onnxruntime")
    return runtime.InferenceSession(source, providers=["CPUExecutionProvider"])


def openvino(path: Path, tensors: Any, is_inner: bool = False, is_exact: bool = False) -> Runner:
    """As `onnx_runtime`. Unless it `is_exact`, it takes bfloat16 where the CPU has that."""
    core = libraries.load("openvino").Core()
    model = core.read_model(_with_output(path, tensors) if is_inner else path)
    options = {"INFERENCE_PRECISION_HINT": "f32"} if is_exact else {}
    compiled = core.compile_model(model, "CPU", options)
    return _one_at_a_time(lambda images: _pick(compiled(images), tensors))


def _pick(outputs: Any, tensors: Any) -> Any:
    return keras.tree.map_structure(lambda name: np.asarray(outputs[name]), tensors)


def _one_at_a_time(run: Runner) -> Runner:
    """OpenVINO and LiteRT keep one set of buffers, which a server's threads must not share."""
    lock = threading.Lock()

    def locked(images: np.ndarray) -> Any:
        with lock:
            return run(images)

    return locked


def _with_output(path: Path, tensors: Any) -> bytes:
    libraries.require("onnx")
    return with_outputs(libraries.load("onnx").load(path), keras.tree.flatten(tensors)[-1:])


def with_outputs(model: Any, tensors: list[str]) -> bytes:
    """Returns an ONNX model's bytes, with these inner tensors among its outputs."""
    for name in tensors:
        model.graph.output.add(name=name).type.tensor_type.elem_type = 1  # float32
    content = model.SerializeToString()
    del model.graph.output[-len(tensors) :]
    return content


def litert(path: Path, tensors: Any) -> Runner:
    """Returns a runner for the signature's outputs."""
    libraries.require("ai_edge_litert")
    module = libraries.load("ai_edge_litert.interpreter")
    options = {"model_content": path.read_bytes(), "num_threads": os.cpu_count()}
    signature = module.Interpreter(**options).get_signature_runner()
    return _one_at_a_time(lambda images: _pick(signature(images=images), tensors))


def saved_model(path: Path, tensors: Any) -> Runner:
    """Returns a runner for the endpoint's outputs. A GPU would compute them in TF32."""
    tf = tensorflow()
    with tf.device("CPU"):
        loaded = tf.saved_model.load(path)

    def run(images: np.ndarray) -> Any:
        with tf.device("CPU"):
            return _pick(loaded.serve(images), tensors)

    return run
