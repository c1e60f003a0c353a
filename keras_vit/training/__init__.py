"""Recipes, their optimisers, devices, and runs that survive an interruption."""

from keras_vit.models.objectives import CrossEntropy
from keras_vit.models.optimizers import AdamW, MomentumSGD
from keras_vit.training.catalog import get_recipe, list_recipes
from keras_vit.training.devices import Devices, setup_devices
from keras_vit.training.recipe import Recipe
from keras_vit.training.runs import Run, train
from keras_vit.training.schedule import WarmupDecay

__all__ = [
    "AdamW",
    "CrossEntropy",
    "Devices",
    "MomentumSGD",
    "Recipe",
    "Run",
    "WarmupDecay",
    "get_recipe",
    "list_recipes",
    "setup_devices",
    "train",
]
