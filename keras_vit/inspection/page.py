"""Every inspection plot of a model and some images, on one HTML page."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_vit import outputs
from keras_vit.html import Document
from keras_vit.images import as_pixels, each_source, rescale_for
from keras_vit.inspection import image_plots, model_plots
from keras_vit.inspection.tracing import NotApplicableError, vit_config
from keras_vit.models import ViT, guards
from keras_vit.plotting import Figure

_IMAGE_PLOTS: dict[str, Callable[..., Figure]] = {
    "patches": image_plots.plot_patches,
    "rollout": image_plots.plot_attention_rollout,
    "class_map": image_plots.plot_class_map,
    "attention": image_plots.plot_attention_maps,
    "passage": image_plots.plot_passage,
}
_CAPTIONS = {
    "patches": "The image as the model receives it, cut into patches.",
    "rollout": "Redder where the output draws on the image, through all blocks.",
    "class_map": "Redder where the image speaks for the likeliest class.",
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
    inputs: list[Any] = list(each_source(images))  # Each plot reads them by the model's range.
    if not inputs:
        raise ValueError("There are no images to inspect.")
    for image in inputs:  # A bad one shows before anything is written.
        as_pixels(image, model.config.channels, rescale=rescale_for(model.config))
    folder = Path(output).expanduser()
    numbered = [f"{kind}_{n}" for kind in _IMAGE_PLOTS for n in range(1, len(inputs) + 1)]
    plots = [*numbered, *(_CAPTIONS.keys() - _IMAGE_PLOTS.keys())]
    outputs.check([folder / "index.html", *(folder / f"{name}.png" for name in plots)])

    page = Document(f"Inside a ViT from {source}" if source else f"Inside {model.name}")

    def picture(kind: str, plot: Callable[..., Figure], *arguments: Any, suffix: str = "") -> None:
        path = folder / f"{kind}{suffix}.png"
        try:
            outputs.write(path, plot(model, *arguments).savefig)
        except NotApplicableError as error:
            page.text(str(error))
        else:
            page.figure(path.name, path.stem.replace("_", " "), _CAPTIONS[kind])

    has_classes = model.num_classes and model.config.is_classifier
    classifies = has_classes and not guards.untrained_outputs(model).any()
    for number, image in enumerate(inputs, 1):
        is_file = isinstance(image, str | os.PathLike)
        page.heading(os.fspath(image) if is_file else f"Image {number}")
        if classifies:
            predictions = (f"{label} ({prob:.1%})" for label, prob in model.classify(image, 3)[0])
            page.text(" · ".join(predictions))
        for kind, plot in _IMAGE_PLOTS.items():
            picture(kind, plot, image, suffix=f"_{number}")
    page.heading("The model")
    picture("filters", model_plots.plot_filter_components)
    picture("position_similarity", model_plots.plot_position_similarity)
    picture("attention_distance", model_plots.plot_attention_distance, inputs)
    outputs.write_text(folder / "index.html", str(page))
    return folder / "index.html"
