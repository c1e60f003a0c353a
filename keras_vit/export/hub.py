"""Writes a model as a folder that transformers or timm opens, with a model card for the hub."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_vit import checkpoints, outputs
from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, covered_size, keeps_shape, versions
from keras_vit.models import ImageModel, named_weights, state_of, weights
from keras_vit.tasks import task_of

FORMATS = tuple(checkpoints.WRITERS)
# By `Task.method`: the card's word for the model, the hub's pipeline tag, and the outputs' heading.
_KINDS = {
    "classify": ("classifier", "image-classification", "Classes"),
    "estimate": ("regressor", None, "Targets, which the logits give in their own units"),
    "embed": ("encoder", "image-feature-extraction", ""),
}


def write(model: ImageModel, kind: str, folder: Path, metrics: dict[str, Any]) -> None:
    """Writes the weights, the configs and a model card into a new folder."""
    _check_ranges(model.config, kind)
    arrays = {name: replicas.to_host(weight) for name, weight in named_weights(model).items()}
    try:
        written = checkpoints.WRITERS[kind](model.config, arrays)
    except ValueError as error:
        raise ValueError(f"{error} {_alternative(model.config, arrays)}") from None
    folder.mkdir()
    tensors = {name: np.ascontiguousarray(array) for name, array in written.tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in written.files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    # safetensors makes its file private.
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
    card = _card(model.config, kind, written.files["config.json"], metrics)
    (folder / "README.md").write_text(card, "utf-8", "backslashreplace")


def _check_ranges(config: ModelConfig, kind: str) -> None:
    """A processor reads only 8-bit pixels. `FULL_16_BITS` passes: every format 1 model has it."""
    for name in ("pixel_range", "float_range"):
        supported = [None, (0, 255), versions.FULL_16_BITS if name == "pixel_range" else None]
        if (stored := getattr(config, name)) not in supported:
            raise ValueError(
                f"{kind} cannot express `{name}={stored}`, so it would misread this model's "
                "images. ONNX, LiteRT and SavedModel keep the range. Or export "
                f"`model.reconfigure({name}=None)`, and scale its images to 0-255 yourself."
            )


def check_resizing(ours: ModelConfig, read_back: ModelConfig, kind: str) -> None:
    """Refuses a folder whose processor would show the model another part of an image."""
    if len({(covered_size(x), keeps_shape(x), x.interpolation) for x in (ours, read_back)}) > 1:
        raise ValueError(
            f"{kind} cannot express `crop_fraction={ours.crop_fraction}` with "
            f"`interpolation={ours.interpolation!r}`. ONNX, LiteRT and SavedModel keep any rule."
        )


def licence_notice(config: ModelConfig) -> str | None:
    """Returns what the licence requires before the folder is shared, if anything."""
    if config.family != "dinov3":
        return None
    return (
        "These weights derive from DINOv3, and may be shared only under the DINOv3 License, with "
        "a copy of its text. Put LICENSE.md from the source's repository beside them before you "
        "upload or pass them on."
    )


def metrics_of(given: Any) -> dict[str, Any]:
    """Returns the metrics of a model's run, unless its weights have changed since."""
    if isinstance(given, ImageModel):
        digest, metrics = state_of(given).measured or ("", {})
        return metrics if digest == weights.digest(given) else {}
    file = checkpoints.keras_file(given)
    if file and file.name == "model.keras" and outputs.is_ours(file):
        results = file.with_name("metrics.json")
        return json.loads(results.read_bytes()) if results.exists() else {}
    return {}


def _alternative(config: ModelConfig, arrays: dict[str, np.ndarray]) -> str:
    if getattr(config, "merge_tokens", 0):
        return "Export it with `merge_tokens=0`."
    try:
        checkpoints.WRITERS["timm"](config, arrays)
    except ValueError:
        return "ONNX, LiteRT and SavedModel hold any model."
    return (
        'Use `format="timm"` (--format timm): with timm installed, transformers\' Auto classes '
        "open that too."
    )


def _card(config: ModelConfig, kind: str, settings: dict[str, Any], metrics: dict[str, Any]) -> str:
    preset = checkpoints.preset_of(config)
    source = config.source or ""
    repository = preset.repository if preset else None
    if not preset and source.startswith("hf://"):
        repository = source.removeprefix("hf://").split("@")[0]
    method = task_of(config).method if config.num_classes else "embed"
    title, pipeline, outputs_heading = _KINDS[method]
    metadata: dict[str, Any] = {"library_name": kind, "tags": ["keras_vit"]}
    metadata |= {"pipeline_tag": pipeline} if pipeline else {}
    metadata |= {"base_model": repository} if repository else {}
    notice = licence_notice(config)
    licence = "DINOv3 License" if notice else preset and preset.licence
    if licence and " " in licence:  # It is none of the hub's standard licences.
        metadata |= {"license": "other", "license_name": licence.lower().replace(" ", "-")}
    elif licence:
        metadata["license"] = licence.lower()

    origin = "Its weights did not start from a checkpoint."
    if source:
        terms = f"whose licence is {licence}" if licence else "whose licence applies to them"
        origin = f"Its weights started from {_escape(repository or source)}, {terms}."
    if config.num_classes:
        model_class = "AutoModelForImageClassification"
    else:
        model_class = "AutoModel" if kind == "timm" else settings["architectures"][0]
    size = "x".join(map(str, config.image_size))
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()),
        "---\n",
        f"# An image {title}\n",
        f"This model was written by keras_vit, for 8-bit images of {size} pixels. {origin}"
        + (" It needs timm installed.\n" if kind == "timm" else "\n"),
        f"```python\nfrom transformers import AutoImageProcessor, {model_class}\n",
        'processor = AutoImageProcessor.from_pretrained("OWNER/NAME")',
        f'model = {model_class}.from_pretrained("OWNER/NAME")\n```',
    ]
    if notice:
        lines += ["\n## Licence\n", notice]
    if scores := {k: v for k, v in metrics.items() if k.startswith(("validation_", "test_"))}:
        lines += ["\n## Results\n", "| Measure | Value |", "|---|---|"]
        for name, value in scores.items():
            lines.append(f"| {name.replace('_', ' ').capitalize()} | {round(value, 4)} |")
        if metrics.get("epoch_chosen_by"):
            lines.append("\nThe validation images chose the epoch, so expect worse on new images.")
    if names := config.class_names:
        more = f", and {len(names) - 100:,} more in `config.json`" if len(names) > 100 else ""
        lines += [f"\n## {outputs_heading}\n", "; ".join(map(_escape, names[:100])) + more]
    return "\n".join(lines) + "\n"


def _escape(name: str) -> str:
    """Escapes Markdown and HTML in a name."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(name.split()))
