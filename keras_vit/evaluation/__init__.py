"""The paper's measures, for a `ViT`, a `BiT` or any Keras image classifier."""

from keras_vit.evaluation.audit import Audit, audit
from keras_vit.evaluation.compute import multiply_adds
from keras_vit.evaluation.evaluate import evaluate
from keras_vit.evaluation.few_shot import few_shot, few_shot_table
from keras_vit.evaluation.imagenet_real import imagenet_real
from keras_vit.evaluation.scaling import plot_scaling, scaling_study
from keras_vit.evaluation.search import search
from keras_vit.evaluation.vtab import VTABReport, vtab
from keras_vit.tasks import (
    AnomalyReport,
    DetectionReport,
    MultiLabelReport,
    RegressionReport,
    Report,
    SegmentationReport,
)

__all__ = [
    "AnomalyReport",
    "Audit",
    "DetectionReport",
    "MultiLabelReport",
    "RegressionReport",
    "Report",
    "SegmentationReport",
    "VTABReport",
    "audit",
    "evaluate",
    "few_shot",
    "few_shot_table",
    "imagenet_real",
    "multiply_adds",
    "plot_scaling",
    "scaling_study",
    "vtab",
]
