"""Writes and runs each format. Everything here needs TensorFlow as Keras's backend."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit.export.spelling import respell

Runner = Callable[[np.ndarray], np.ndarray]


def convert(model: keras.Model, kind: str, path: Path, int8: bool, pixels: np.ndarray) -> float:
    """Writes the model, and returns the relative error of what the file then computes."""
    import tensorflow as tf

    output = "logits" if model.num_classes else "features"
    signature = [tf.TensorSpec(model.input_shape, tf.float32, name="images")]

    def serve(images: Any) -> dict[str, Any]:
        return {output: model(images, training=False)}

    function = tf.function(serve, input_signature=signature, autograph=False)
    with _quietly(), tf.device("CPU"):  # A GPU rounds its products.
        write = {"onnx": _onnx, "litert": _litert, "saved_model": _saved_model}[kind]
        run = write(model, function, path, int8)
        batches = [part for part in np.split(pixels, range(1, len(pixels), 8)) if len(part)]
        expected = np.concatenate([function(batch)[output] for batch in batches])
        found = np.concatenate([run(batch) for batch in batches])
    return distance(found, expected)


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the mean distance between two models' outputs, relative to their length."""
    # A length under 1 counts as 1, since logits near zero say nothing either way.
    lengths = np.maximum(np.linalg.norm(expected, axis=-1), 1)
    return float(np.mean(np.linalg.norm(found - expected, axis=-1) / lengths))


def main(kind: str, path: str, int8: str) -> None:
    """Converts the model that another backend's process left beside `path`."""
    folder = Path(path).parent
    model = keras.saving.load_model(folder / "source.keras", compile=False)
    error = convert(model, kind, Path(path), int8 == "True", np.load(folder / "pixels.npy"))
    (folder / "error.txt").write_text(repr(error))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converters report at length on what their users can do nothing about."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _saved_model(model: keras.Model, function: Any, path: Path, int8: bool) -> Runner:
    import tensorflow as tf

    _archive(model, function, path)
    loaded = tf.saved_model.load(path)
    return lambda images: keras.tree.flatten(loaded.serve(images))[0].numpy()


def _archive(model: keras.Model, function: Any, path: Path) -> None:
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", function.python_function, function.input_signature)
    archive.write_out(str(path), verbose=False)


def _onnx(model: keras.Model, function: Any, path: Path, int8: bool) -> Runner:
    import onnx
    import onnxruntime

    graph = _onnx_graph(model, function)
    for value in (*graph.graph.input, *graph.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    respell(graph.graph)
    onnx.save(graph, path)
    if int8:
        from onnxruntime.quantization import quantize_dynamic

        # Without VNNI, a CPU's sums of 8-bit products overflow unless weights keep to 7 bits.
        options = {"per_channel": True, "reduce_range": True}
        quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], **options)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def _onnx_graph(model: keras.Model, function: Any) -> Any:
    """The converter copies its graph dozens of times, so the dense kernels join it afterwards."""
    import tensorflow as tf
    import tf2onnx
    from onnx import numpy_helper

    found = (w for w in model.weights if w.name == "kernel" and len(w.shape) == 2)
    kernels = {f"kernel_{index}": kernel for index, kernel in enumerate(found)}

    def serve(images: Any, *values: Any) -> dict[str, Any]:
        with keras.StatelessScope(list(zip(kernels.values(), values, strict=True))):
            return function.python_function(images)

    specs = (tf.TensorSpec(kernel.shape, tf.float32, name) for name, kernel in kernels.items())
    signature = [*function.input_signature, *specs]
    traced = tf.function(serve, autograph=False)
    converted, _ = tf2onnx.convert.from_function(traced, signature, opset=18)
    graph = converted.graph
    for value in [value for value in graph.input if value.name in kernels]:
        graph.initializer.append(numpy_helper.from_array(kernels[value.name].numpy(), value.name))
        graph.input.remove(value)
    return converted


def _litert(model: keras.Model, function: Any, path: Path, int8: bool) -> Runner:
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    source = path.with_name("saved_model")
    _archive(model, function, source)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source), ["serving_default"])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    path.write_bytes(converter.convert())
    runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return lambda images: keras.tree.flatten(runner(images=images))[0]
