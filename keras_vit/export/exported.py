"""`export.load`: runs an export as the Keras model is run."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.backend import has_vnni
from keras_vit.config import checks
from keras_vit.export import description, libraries, runtimes
from keras_vit.images import as_array
from keras_vit.inference import outputs_for_images
from keras_vit.models import Answering, outputs_of


class ExportedModel(Answering):
    """What `export.load` returns. It prepares images just as the Keras model does.

    Attributes:
        config: Its size, its resizing rule and its classes, as a `ModelConfig`.
        source_size: For masks, the usual size of the images that it learned from.
        runtime: "openvino", "onnxruntime", "litert" or "tensorflow".

    Example:
        >>> load("pets.onnx").runtime  # doctest: +SKIP
        'openvino'
    """

    runtime: str

    def __init__(self, path: str | os.PathLike[str], *, dtype: str = "float32") -> None:
        checks.choice("dtype", dtype, ("float32", "auto"))
        self._path, self._is_exact = Path(path), dtype == "float32"
        self._described = described = description.read(self._path)
        self.runtime = _fastest_runtime(described)
        self._outputs = self._runner(described["output"]["name"])
        blank = np.zeros((1, *described["input"]["shape"][1:]), "float32")
        has_head = described["output"]["name"] != "features"
        classes = self._outputs(blank).shape[-1] if has_head else 0
        self.config = description.as_config(described, classes)
        self.source_size = tuple(described.get("source_size", self.image_size))

    def embed(self, images: Any, batch_size: int = 16) -> np.ndarray:
        """As `ViT.embed`.

        Example:
            >>> load("pets.onnx").embed(["a.jpg", "b.jpg"]).shape  # doctest: +SKIP
            (2, 768)
        """
        batches = list(outputs_of(self._features, self.config, images, batch_size))
        return np.concatenate(batches) if batches else self.embed(self._blank())[:0]

    def predict(self, images: Any, batch_size: int = 16) -> np.ndarray:
        """Returns the outputs for a batch of the model's own size, with pixels from 0 to 255.

        Example:
            >>> load("pets.onnx").predict(np.zeros((3, 224, 224, 3))).shape  # doctest: +SKIP
            (3, 37)
        """
        images, shape = as_array(images), self.config.input_shape
        if images.shape[1:] != shape or not len(images):
            raise ValueError(
                f"`predict` takes an array of shape (images, {', '.join(map(str, shape))}). "
                f"Received {images.shape}. `classify` and `embed` take files, and any size."
            )
        as_they_are = self.config.replace(crop_fraction=None)
        return np.concatenate(list(outputs_for_images(self, as_they_are, images, batch_size)))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self._outputs(np.ascontiguousarray(images, "float32"))

    def _blank(self) -> np.ndarray:
        return np.zeros((*self.image_size, self.config.channels), "uint8")

    @functools.cached_property
    def _features(self) -> runtimes.Runner:
        if not self.num_classes:
            return self._outputs
        if "features" not in self._described:
            raise ValueError(f"{self._path} gives only logits. Export the model again to embed.")
        return self._runner(self._described["features"], is_inner=True)

    def _runner(self, tensor: str, is_inner: bool = False) -> runtimes.Runner:
        if self.runtime == "openvino":
            is_exact = self._is_exact and not self._described["int8"]
            return runtimes.openvino(self._path, tensor, is_inner, is_exact)
        if self.runtime == "onnxruntime":
            return runtimes.onnx_runtime(self._path, tensor, is_inner)
        run = runtimes.litert if self.runtime == "litert" else runtimes.saved_model
        return run(self._path, tensor)


def _fastest_runtime(described: dict[str, Any]) -> str:
    if described["format"] != "onnx":
        return "litert" if described["format"] == "litert" else "tensorflow"
    # OpenVINO's int8 is fast only with fixed ranges, and on a CPU with VNNI.
    is_slow = described["int8"] and not (described.get("calibrated") and has_vnni())
    # OpenVINO computes a batch wrongly with the merging of release 0.1.0.
    is_old = described["merge_tokens"] and "task" not in described
    suits = libraries.has("openvino") and not is_slow and not is_old
    return "openvino" if suits else "onnxruntime"


def is_export(name: str | os.PathLike[str]) -> bool:
    """Whether a name is that of an ONNX file, a LiteRT file or a SavedModel."""
    path = Path(name).expanduser()
    return path.suffix.lower() in (".onnx", ".tflite") or (path / "saved_model.pb").is_file()


def load(path: str | os.PathLike[str], *, dtype: str = "float32") -> ExportedModel:
    """Opens an export on the CPU, with the fastest runtime that is installed.

    Args:
        path: An ONNX file, a LiteRT file or a SavedModel that `save` wrote.
        dtype: With "auto", OpenVINO runs a float file in bfloat16 where the CPU has that.

    Example:
        >>> load("pets.onnx").classify("cat.jpg", top_k=1)  # doctest: +SKIP
        [[('cat', 0.98)]]
    """
    path = Path(os.path.abspath(Path(path).expanduser()))
    if not path.exists():
        raise FileNotFoundError(f"There is no export at {path}.")
    if not is_export(path):
        raise ValueError(
            f"{path} is no ONNX file, LiteRT file or SavedModel. `ViT.from_preset` opens Keras "
            "files, runs, and folders for transformers or timm."
        )
    try:
        return ExportedModel(path, dtype=dtype)
    except (ImportError, OSError, MemoryError, ValueError):
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise ValueError(
            f"{path} is damaged, or its description is another file's: {error}"
        ) from error
