"""Writes each format. Everything here needs TensorFlow as Keras's backend."""

import contextlib
import io
import logging
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_vit.export import onnx_graph, output_kinds
from keras_vit.export.runtimes import POOLED
from keras_vit.models import ImageModel, feature_model


class UnsupportedError(ValueError):
    """A model computes something that the format has no operation for."""

    def __init__(self, kind: str, operations: Iterable[str]) -> None:
        super().__init__(
            f"{kind} has no operation for the model's {', '.join(sorted(set(operations)))}. "
            "Export a SavedModel, or leave out the layer that needs it."
        )


def convert(model: keras.Model, kind: str, path: Path, int8: bool) -> None:
    """Writes one of our models, or one that returns a dict by the names of the file's outputs.

    An ONNX file is quantised later, which needs no TensorFlow.
    """
    import tensorflow as tf

    outputs, features = model.output, {}
    if isinstance(model, ImageModel):
        outputs = {output_kinds.of_ours(model).name: model.output}
        if model.num_classes:
            name = onnx_graph.FEATURES if kind == "onnx" else POOLED
            features[name] = feature_model(model).output
    with_features = keras.Model(model.input, outputs | features)
    with quietly(), tf.device("CPU"):
        if kind == "onnx":
            _onnx(with_features, list(outputs), path)
        elif kind == "litert":
            _litert(with_features, path, int8)
        else:
            _saved_model(with_features, path)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences the converters, whose many messages are nothing that a user can act on."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _onnx(model: keras.Model, outputs: list[str], path: Path) -> None:
    from onnx import defs

    converted = onnx_graph.build(model, outputs)
    if unknown := [node.op_type for node in converted.graph.node if not defs.has(node.op_type)]:
        raise UnsupportedError("ONNX", unknown)
    path.write_bytes(converted.SerializeToString())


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

    source = path.with_name("saved_model")
    _saved_model(model, source)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source), ["serving_default"])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    try:
        content = converter.convert()
    except Exception as error:  # The converter's own class of errors is not public.
        unknown = re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(error))
        if unknown:
            raise UnsupportedError("LiteRT", unknown) from None
        raise
    shutil.rmtree(source)  # Free the disk space before writing the file.
    path.write_bytes(content)
