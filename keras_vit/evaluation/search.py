"""Finds photos in a folder by an example, or by words."""

import os
from typing import Any

import numpy as np

from keras_vit.checkpoints import PresetName
from keras_vit.config import checks, counted, listed, warn
from keras_vit.data import image_sources
from keras_vit.images import as_pixels
from keras_vit.models import ImageModel, embedding_cache, text_embeddings

BY_EXAMPLE, BY_WORDS = PresetName("dinov2_s14"), PresetName("siglip_b16")


def search(
    folder: str | os.PathLike[str],
    *,
    like: Any = None,
    text: str | None = None,
    preset: Any = None,
    top_k: int = 10,
) -> list[tuple[str, float]]:
    """Returns the paths and the cosine similarities of a folder's nearest photos, the best first.

    Embeddings are cached, so a second search embeds only the photos that are new or changed. A
    damaged photo is skipped, and named in a warning.

    Args:
        folder: It is searched at any depth.
        like: An example: one image, as `classify` takes it.
        text: Or words, such as "a dog on a beach".
        preset: Anything that `from_preset` takes, or for an example a model. Words need SigLIP or
            CLIP. The default is "dinov2_s14" for an example, and "siglip_b16" for words.
        top_k: The most photos to return.

    Example:
        >>> keras_vit.search("photos", text="a red bicycle", top_k=1)  # doctest: +SKIP
        [('photos/2021/0412.jpg', 0.13)]
    """
    checks.integer("top_k", top_k)
    if (like is None) == (text is None):
        raise ValueError(
            "Pass either an example as `like=` (--like), or words as `text=` (--text)."
        )
    if text is not None and (not isinstance(text, str) or not text.strip()):
        raise ValueError(f"`text` must be some words. Received {text!r}.")
    if text is not None and isinstance(preset, ImageModel):
        raise ValueError("A model holds no text tower. For words, pass its checkpoint's name.")
    if not os.path.isdir(os.path.expanduser(folder)):
        raise FileNotFoundError(f"There is no folder at {folder}.")
    paths = list(image_sources(folder))

    if text is None:
        as_pixels(like)  # A fault of the example shows before a download.
        model = encoder_of(preset or BY_EXAMPLE)
        [wanted] = model.embed([like])
    else:
        [wanted] = text_embeddings(preset or BY_WORDS, [text])
        model = encoder_of(preset or BY_WORDS)
    vectors, faults = embedding_cache.embed(model, paths)
    if len(faults) == len(paths):
        raise ValueError(f"No image in {folder} can be read:{listed(map(str, faults.values()))}")
    if faults:
        warn(f"{counted(len(faults), 'image', 'are')} skipped:{listed(map(str, faults.values()))}")
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) * np.linalg.norm(wanted)
    scores = np.clip(vectors @ wanted / np.maximum(lengths, 1e-12), -1, 1)
    order = [index for index in np.argsort(-scores, kind="stable").tolist() if index not in faults]
    return [(paths[index], float(scores[index])) for index in order[:top_k]]


def encoder_of(preset: Any) -> ImageModel:
    """Returns a model as it is, and a checkpoint without its head and that head's crop."""
    if isinstance(preset, ImageModel):
        return preset
    return ImageModel.from_preset(preset, num_classes=0, crop_fraction=None)
