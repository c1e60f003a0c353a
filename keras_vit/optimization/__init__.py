"""Optimisers, schedules, losses and metrics."""

from keras_vit.optimization import annealing, losses, metrics, segmentation
from keras_vit.optimization.annealing import CLIP_NORM, WEIGHT_DECAY, AnnealedAdamW
from keras_vit.optimization.detection import BoxLoss
from keras_vit.optimization.losses import CrossEntropy, Divergence, ScaledError
from keras_vit.optimization.metrics import Accuracy, ExactMatch, Unweighted, probabilities
from keras_vit.optimization.muon import Muon
from keras_vit.optimization.optimizers import (
    AdamW,
    LayerwiseOptimizer,
    MomentumSGD,
    SharedLossScale,
    lasting_state,
)
from keras_vit.optimization.schedules import DECAYS, WarmupDecay
from keras_vit.optimization.segmentation import MaskLoss, MeanOverlap, PixelAccuracy
