"""Optimisers, schedules, losses and metrics."""

from keras_vit.optimization import annealing, measures, objectives, pixelwise
from keras_vit.optimization.annealing import CLIP_NORM, WEIGHT_DECAY, AnnealedAdamW
from keras_vit.optimization.measures import Accuracy, ExactMatch, Unweighted
from keras_vit.optimization.muon import Muon
from keras_vit.optimization.objectives import CrossEntropy, Divergence, ScaledError
from keras_vit.optimization.optimizers import (
    AdamW,
    LayerwiseOptimizer,
    MomentumSGD,
    SharedLossScale,
    lasting_state,
)
from keras_vit.optimization.pixelwise import MaskLoss, MeanOverlap, PixelAccuracy
from keras_vit.optimization.schedule import DECAYS, WarmupDecay
