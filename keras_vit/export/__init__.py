"""Deployment formats: ONNX, LiteRT, SavedModel, and folders for transformers and timm."""

from keras_vit.export.load import ExportedModel, is_export, load
from keras_vit.export.save import FORMATS, Exported, save

__all__ = ["Exported", "ExportedModel", "load", "save"]
