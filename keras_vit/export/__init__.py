"""Deployment formats: ONNX, LiteRT and TensorFlow's SavedModel."""

from keras_vit.export.saving import Exported, save

__all__ = ["Exported", "save"]
