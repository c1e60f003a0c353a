"""Writes a model as a folder that transformers or timm opens, and that the hub takes as it is."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from keras_vit import checkpoints, outputs
from keras_vit.backend import replicas
from keras_vit.config import ModelConfig, task_of
from keras_vit.models import ImageModel, named_weights, weights

FORMATS = tuple(checkpoints.WRITERS)
# By the method that answers: what a card calls the model, its pipeline, and what its outputs are.
_KINDS = {
    "classify": ("classifier", "image-classification", "Classes"),
    "estimate": ("regressor", None, "Targets, which the logits give in their own units"),
    "embed": ("encoder", "image-feature-extraction", ""),
}


def write(model: ImageModel, kind: str, folder: Path, metrics: dict[str, Any]) -> None:
    """Writes the weights, the configs and a model card into a new folder."""
    arrays = {name: replicas.to_host(weight) for name, weight in named_weights(model).items()}
    try:
        written = checkpoints.WRITERS[kind](model.config, arrays)
    except ValueError as error:
        raise ValueError(f"{error} {_way_out(model.config, arrays)}") from None
    folder.mkdir()
    tensors = {name: np.ascontiguousarray(array) for name, array in written.tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in written.files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    # safetensors makes its file private.
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
    card = _card(model.config, kind, written.files["config.json"], metrics)
    (folder / "README.md").write_text(card, "utf-8", "backslashreplace")


def metrics_of(given: Any) -> dict[str, Any]:
    """Returns what a run measured of a model or of its folder, unless it has trained since."""
    if isinstance(given, ImageModel):
        digest, metrics = weights.measured.get(given, ("", {}))
        return metrics if digest == weights.digest(given) else {}
    file = checkpoints.keras_file(given)
    if file and file.name == "model.keras" and outputs.is_ours(file):
        results = file.with_name("metrics.json")
        return json.loads(results.read_bytes()) if results.exists() else {}
    return {}


def _way_out(config: ModelConfig, arrays: dict[str, np.ndarray]) -> str:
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
    row, source = checkpoints.preset_of(config), config.source or ""
    repository = row.repository if row else source.startswith("hf://") and source[5:].split("@")[0]
    what, pipeline, outputs_are = _KINDS[task_of(config).method if config.num_classes else "embed"]
    facts: dict[str, Any] = {"library_name": kind, "tags": ["keras_vit"]}
    facts |= {"pipeline_tag": pipeline} if pipeline else {}
    facts |= {"base_model": repository} if repository else {}
    if row and " " in row.licence:  # It is none of the hub's standard licences.
        facts |= {"license": "other", "license_name": row.licence.lower().replace(" ", "-")}
    elif row:
        facts["license"] = row.licence.lower()

    origin = "Its weights did not start from a checkpoint."
    if source:
        terms = f"whose licence is {row.licence}" if row else "whose licence applies to them"
        origin = f"Its weights started from {_as_text(repository or source)}, {terms}."
    opener = "AutoModelForImageClassification" if config.num_classes else "AutoModel"
    opener = opener if config.num_classes or kind == "timm" else settings["architectures"][0]
    size = "x".join(map(str, config.image_size))
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in facts.items()),
        "---\n",
        f"# An image {what}\n",
        f"This model was written by keras_vit, for images of {size} pixels. {origin}"
        + (" It needs timm installed.\n" if kind == "timm" else "\n"),
        f"```python\nfrom transformers import AutoImageProcessor, {opener}\n",
        'processor = AutoImageProcessor.from_pretrained("OWNER/NAME")',
        f'model = {opener}.from_pretrained("OWNER/NAME")\n```',
    ]
    if figures := {k: v for k, v in metrics.items() if k.startswith(("validation_", "test_"))}:
        lines += ["\n## Results\n", "| Measure | Value |", "|---|---|"]
        for name, value in figures.items():
            lines.append(f"| {name.replace('_', ' ').capitalize()} | {round(value, 4)} |")
    if names := config.class_names:
        more = f", and {len(names) - 100:,} more in `config.json`" if names[100:] else ""
        lines += [f"\n## {outputs_are}\n", "; ".join(map(_as_text, names[:100])) + more]
    return "\n".join(lines) + "\n"


def _as_text(name: str) -> str:
    """Keeps Markdown and HTML from reading anything into a name."""
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(name.split()))
