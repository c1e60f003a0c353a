"""Recipes, their optimisers, devices, and runs that survive an interruption."""

from keras_vit.backend import Devices, setup_devices
from keras_vit.optimization import AdamW, CrossEntropy, MomentumSGD, Muon, WarmupDecay
from keras_vit.training import diagnosis
from keras_vit.training.any_model import open_model
from keras_vit.training.catalog import get_recipe, list_recipes
from keras_vit.training.recipe import Recipe, deciding_fields, self_supervision
from keras_vit.training.runs import Run, train
from keras_vit.training.start import adapted_copy
from keras_vit.training.store import RunFolder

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
