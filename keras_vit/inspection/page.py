"""Every inspection plot of a model and some images, on one HTML page."""

import html
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from keras_vit import outputs
from keras_vit.config import task_of
from keras_vit.figures import Figure
from keras_vit.images import each_image
from keras_vit.inspection import image_plots, model_plots
from keras_vit.inspection.tracing import NotApplicableError, vit_config
from keras_vit.models import ViT

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<style>
body { font-family: system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
figure { display: inline-table; vertical-align: top; margin: 0.3rem }
figcaption { display: table-caption; caption-side: bottom; color: #555; font-size: 0.9rem }
img { max-width: 100% }
</style>"""
_IMAGE_PLOTS: dict[str, Callable[..., Figure]] = {
    "patches": image_plots.plot_patches,
    "rollout": image_plots.plot_attention_rollout,
    "class_map": image_plots.plot_class_map,
    "attention": image_plots.plot_attention_maps,
    "passage": image_plots.plot_passage,
}
_CAPTIONS = {
    "patches": "The image as the model receives it, cut into patches.",
    "rollout": "Brighter where the output draws on the image, through all blocks.",
    "class_map": "Brighter where more attention would raise the likeliest class. It is diffuse "
    "when one object fills the picture, or when there are few patches.",
    "attention": "What each head of each block attends to.",
    "passage": "The patches after each block. Those of one colour are alike to the model.",
    "filters": "The main patterns that the first layer looks for in a patch.",
    "position_similarity": "Each tile shows how alike one position is to all the others.",
    "attention_distance": "How far each head looks, in pixels, on these images.",
}


def write_page(model: ViT, images: Any, output: str | os.PathLike[str]) -> Path:
    """Writes every plot as a PNG, and an `index.html` that shows them, whose path it returns.

    A plot that does not apply to the model is replaced by the reason.

    Example:
        >>> write_page(model, ["cat.jpg", "dog.jpg"], "report")  # doctest: +SKIP
    """
    source = vit_config(model).source
    images = list(images) if isinstance(images, Iterator | tuple) else images
    inputs = list(each_image(images, model.config.channels))
    if not inputs:
        raise ValueError("There are no images to inspect.")
    names = images if isinstance(images, list) else [images] * len(inputs)
    folder = Path(output).expanduser()
    numbered = [f"{kind}_{n}" for kind in _IMAGE_PLOTS for n in range(1, len(inputs) + 1)]
    plots = [*numbered, *(_CAPTIONS.keys() - _IMAGE_PLOTS.keys())]
    outputs.check([folder / "index.html", *(folder / f"{name}.png" for name in plots)])

    def picture(kind: str, plot: Callable[..., Figure], *arguments: Any, suffix: str = "") -> str:
        name = kind + suffix
        try:
            outputs.write(folder / f"{name}.png", plot(model, *arguments).savefig)
        except NotApplicableError as error:
            return f"<p>{html.escape(str(error))}</p>"
        image = f'<img src="{name}.png" alt="{name.replace("_", " ")}">'
        return f"<figure>{image}<figcaption>{_CAPTIONS[kind]}</figcaption></figure>"

    title = html.escape(f"Inside a ViT from {source}" if source else f"Inside {model.name}")
    lines = [_HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>"]
    for number, (name, pixels) in enumerate(zip(names, inputs, strict=True), 1):
        heading = os.fspath(name) if isinstance(name, str | os.PathLike) else f"Image {number}"
        lines.append(f"<h2>{html.escape(heading)}</h2>")
        if model.num_classes and task_of(model.config).method == "classify":
            answers = (f"{label} ({chance:.1%})" for label, chance in model.classify(pixels, 3)[0])
            lines.append(f"<p>{html.escape(' · '.join(answers))}</p>")
        for kind, plot in _IMAGE_PLOTS.items():
            lines.append(picture(kind, plot, pixels, suffix=f"_{number}"))
    lines += [
        "<h2>The model</h2>",
        picture("filters", model_plots.plot_filter_components),
        picture("position_similarity", model_plots.plot_position_similarity),
        picture("attention_distance", model_plots.plot_attention_distance, inputs),
    ]
    outputs.write_text(folder / "index.html", "\n".join(lines) + "\n")
    return folder / "index.html"
