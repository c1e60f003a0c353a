"""Recipes, their optimisers, devices, and runs that survive an interruption."""

from keras_vit.backend import Devices, setup_devices
from keras_vit.optimization import AdamW, CrossEntropy, MomentumSGD, Muon, WarmupDecay
from keras_vit.training import self_check
from keras_vit.training.build import adapted_copy, open_model
from keras_vit.training.image_size import for_whole_images as size_for_whole_images
from keras_vit.training.named_recipes import get_recipe, list_recipes
from keras_vit.training.provenance import provenance_of
from keras_vit.training.recipe import Recipe, deciding_fields, is_self_supervised
from keras_vit.training.run_folder import RunFolder
from keras_vit.training.train import Run, train

__all__ = [
    "AdamW",
    "CrossEntropy",
    "Devices",
    "MomentumSGD",
    "Muon",
    "Recipe",
    "Run",
    "WarmupDecay",
    "get_recipe",
    "list_recipes",
    "setup_devices",
    "train",
]
