"""Measures of what a `ViT` does, which return arrays, and plots that draw them."""

from keras_vit.inspection.attention import (
    attention_distance,
    attention_maps,
    attention_rollout,
    class_map,
)
from keras_vit.inspection.during_training import PassageCallback
from keras_vit.inspection.embeddings import Passage, filter_components, passage, position_similarity
from keras_vit.inspection.image_plots import (
    plot_attention_maps,
    plot_attention_rollout,
    plot_class_map,
    plot_passage,
    plot_patches,
)
from keras_vit.inspection.model_plots import (
    plot_attention_distance,
    plot_filter_components,
    plot_position_similarity,
)
from keras_vit.inspection.page import write_page

__all__ = [
    "Passage",
    "PassageCallback",
    "attention_distance",
    "attention_maps",
    "attention_rollout",
    "class_map",
    "filter_components",
    "passage",
    "plot_attention_distance",
    "plot_attention_maps",
    "plot_attention_rollout",
    "plot_class_map",
    "plot_filter_components",
    "plot_passage",
    "plot_patches",
    "plot_position_similarity",
    "position_similarity",
    "write_page",
]
