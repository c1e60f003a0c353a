"""`export.load`: runs an export through the same methods as the Keras model."""

import base64
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

from keras_vit import migrations
from keras_vit.backend import has_vnni
from keras_vit.config import checks
from keras_vit.export import description, libraries, output_kinds, runtimes
from keras_vit.images import as_array, check_range
from keras_vit.models import AnomalyStatistics, PredictionMethods, outputs_of
from keras_vit.tasks import TASKS, task_of


class ExportedModel(PredictionMethods):
    """What `export.load` returns. It prepares images just as the Keras model does.

    Attributes:
        config: Its size, its resizing rule and its classes, as a `ModelConfig`.
        source_size: For masks and boxes, the usual size of the images that it learned from.
        runtime: "openvino", "onnxruntime", "litert" or "tensorflow".

    Example:
        >>> load("pets.onnx").runtime  # doctest: +SKIP
        'openvino'
    """

    runtime: str

    def __init__(self, path: str | os.PathLike[str], *, dtype: str = "float32") -> None:
        checks.choice("dtype", dtype, ("float32", "auto"))
        self._path = Path(path)
        self._is_exact = dtype == "float32"
        self._described = described = description.read(self._path)
        self.runtime = _fastest_runtime(described)
        self._output_name = described["output"]["name"]
        self._outputs = self._runner(described["output"].get("tensors", self._output_name))
        # Run the model once to count its outputs.
        blank = np.zeros((1, *described["input"]["shape"][1:]), "float32")
        first = np.atleast_2d(keras.tree.flatten(self._outputs(blank))[0])
        classes = 0 if self._output_name == "features" else first.shape[-1]
        if (task := described.get("task")) in TASKS:
            classes -= TASKS[task].other_outputs
        self.config = description.as_config(described, classes)
        self.source_size = tuple(described.get("source_size", self.image_size))
        self.uses_tiles = described.get("uses_tiles", False)
        stored = described.pop(description.STATISTICS, None)
        self.anomaly_statistics = stored and AnomalyStatistics.from_bytes(base64.b64decode(stored))

    def embed(self, images: Any, batch_size: int = 16) -> np.ndarray:
        """As `ViT.embed`.

        Example:
            >>> load("pets.onnx").embed(["a.jpg", "b.jpg"]).shape  # doctest: +SKIP
            (2, 768)
        """
        batches = list(outputs_of(self._features, self.config, images, batch_size))
        return np.concatenate(batches) if batches else self.embed(self._blank())[:0]

    def estimate(self, images: Any, batch_size: int = 16) -> np.ndarray:
        """As `ViT.estimate`.

        Example:
            >>> load("ages.onnx").estimate("a.jpg")  # doctest: +SKIP
            array([[34.2]], dtype=float32)
        """
        self._check_can_decode()
        return super().estimate(images, batch_size)

    def predict(self, images: Any, batch_size: int = 16) -> Any:
        """Returns the outputs as the Keras model gives them, in a list or a dict if it does.

        Args:
            images: An array at the model's own size, with pixels from 0 to 255, which is run as
                it is. Or files, Pillow images, a folder or a split, as for `classify`.
            batch_size: Images computed at once.

        Example:
            >>> load("pets.onnx").predict(np.zeros((3, 224, 224, 3))).shape  # doctest: +SKIP
            (3, 37)
        """
        first = images[0] if isinstance(images, list | tuple) and images else images
        if hasattr(first, "shape") or isinstance(first, list | tuple):
            batches = self._batches(as_array(images), checks.integer("batch_size", batch_size))
        else:
            batches = outputs_of(lambda pixels: pixels, self.config, images, batch_size)
        outputs = [run_export(self, batch) for batch in batches]
        if not outputs:
            raise ValueError("`images` is empty.")
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)

    def _batches(self, images: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
        shape = self.config.input_shape
        if images.shape[1:] != shape or not len(images):
            raise ValueError(
                f"`predict` takes an array of shape (images, {', '.join(map(str, shape))}). "
                f"Received {images.shape}. Files and Pillow images may have any size."
            )
        if not np.isfinite(images).all():
            raise ValueError("The images have pixels that are NaN or infinite.")
        check_range(images, self.config)
        return (images[i : i + batch_size] for i in range(0, len(images), batch_size))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Returns logits, even if the file gives probabilities, since the tasks decode logits."""
        self._check_can_decode()
        outputs = run_export(self, images)
        if self._output_name != "probabilities":
            return outputs
        return as_logits(outputs, task_of(self.config).activation(self.config))

    def _check_can_decode(self) -> None:
        if self._output_name == output_kinds.UNKNOWN:
            raise ValueError(
                f"Nothing says what the outputs of {self._path.name} mean. `predict` returns them "
                "as they are. For classes or estimates, export a model with one output for each "
                "image that ends in a softmax or a sigmoid, or that is compiled with its loss."
            )
        if self._described.get("untrained"):
            raise ValueError(
                f"The head of {self._path.name} is all zeros, so every image would get the same "
                "output. Fine-tune the model, and export it again."
            )

    def _blank(self) -> np.ndarray:
        return np.zeros((*self.image_size, self.config.channels), "uint8")

    @functools.cached_property
    def _features(self) -> runtimes.Runner:
        if not self.num_classes:
            return self._outputs
        if "features" not in self._described:
            raise ValueError(
                f"{self._path} gives only its {self._output_name}, which `predict` returns. "
                "To embed, export the ViT itself, or the model without its head."
            )
        return self._runner(self._described["features"], is_inner=True)

    @functools.cached_property
    def with_features(self) -> runtimes.Runner:
        """Gives a classifier's logits and then its features, side by side."""
        run = self._runner([self._output_name, self._described["features"]], is_inner=True)
        return lambda images: np.concatenate(run(images), axis=-1)

    def _runner(self, tensors: Any, is_inner: bool = False) -> runtimes.Runner:
        if self.runtime == "openvino":
            is_exact = self._is_exact and not self._described["int8"]
            return runtimes.openvino(self._path, tensors, is_inner, is_exact)
        if self.runtime == "onnxruntime":
            return runtimes.onnx_runtime(self._path, tensors, is_inner)
        run = runtimes.litert if self.runtime == "litert" else runtimes.saved_model
        return run(self._path, tensors)


def run_export(model: ExportedModel, pixels: np.ndarray) -> Any:
    """Returns the file's raw outputs for a prepared batch, without checking the pixels' range."""
    return model._outputs(np.ascontiguousarray(pixels, "float32"))


def as_logits(probabilities: np.ndarray, activation: str | None) -> np.ndarray:
    """Undoes a softmax or a sigmoid. Where float32 gave 0 or 1, the logit stays finite."""
    clipped = np.clip(probabilities.astype("float64"), 1e-38, 1 - 1e-12)
    return (special.logit if activation == "sigmoid" else np.log)(clipped).astype("float32")


def _fastest_runtime(described: dict[str, Any]) -> str:
    if described["format"] != "onnx":
        return "litert" if described["format"] == "litert" else "tensorflow"
    # OpenVINO's int8 is fast only with fixed ranges, and on a CPU with VNNI.
    is_slow = described["int8"] and not (described.get("calibrated") and has_vnni())
    use_openvino = (
        libraries.has("openvino") and not is_slow and not migrations.has_old_merging(described)
    )
    return "openvino" if use_openvino else "onnxruntime"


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
