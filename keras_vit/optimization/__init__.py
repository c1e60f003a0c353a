"""Optimisers, schedules, losses and metrics."""

from keras_vit.optimization import annealing, measures, objectives
from keras_vit.optimization.annealing import CLIP_NORM, WEIGHT_DECAY
from keras_vit.optimization.measures import Accuracy, ExactMatch, Unweighted, accuracy
from keras_vit.optimization.objectives import CrossEntropy
from keras_vit.optimization.optimizers import (
    AdamW,
    LayerwiseOptimizer,
    MomentumSGD,
    SharedLossScale,
)
from keras_vit.optimization.schedule import DECAYS, WarmupDecay
