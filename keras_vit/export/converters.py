"""Writes each format. Everything here needs TensorFlow as Keras's backend."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_vit.export import description, onnx_graph
from keras_vit.export.runtimes import POOLED
from keras_vit.models import ImageModel, feature_model


def convert(model: ImageModel, kind: str, path: Path, int8: bool) -> None:
    """Writes the model. An ONNX file is quantised later, which needs no TensorFlow."""
    import tensorflow as tf

    outputs = {description.output_name(model.config): model.output}
    if model.num_classes:
        outputs[onnx_graph.FEATURES if kind == "onnx" else POOLED] = feature_model(model).output
    with quietly(), tf.device("CPU"):
        if kind == "onnx":
            path.write_bytes(onnx_graph.build(model, outputs).SerializeToString())
        elif kind == "litert":
            _litert(keras.Model(model.input, outputs), path, int8)
        else:
            _saved_model(keras.Model(model.input, outputs), path)


def main(kind: str, path: str, int8: str) -> None:
    """Converts the model that another backend's process left beside `path`."""
    model = keras.saving.load_model(Path(path).with_name("source.keras"), compile=False)
    convert(model, kind, Path(path), int8 == "True")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The converters report at length on what their users can do nothing about."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _saved_model(model: keras.Model, path: Path) -> None:
    import tensorflow as tf

    def serve(images: Any) -> dict[str, Any]:
        return model(images, training=False)

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve, [tf.TensorSpec(model.input_shape, tf.float32, "images")])
    archive.write_out(str(path), verbose=False)


def _litert(model: keras.Model, path: Path, int8: bool) -> None:
    import tensorflow as tf

    _saved_model(model, source := path.with_name("saved_model"))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source), ["serving_default"])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    path.write_bytes(converter.convert())
