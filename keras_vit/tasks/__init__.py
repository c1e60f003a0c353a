"""A folder for each thing that a model can learn. `base.Task` says what each must provide."""

from keras_vit.config import ModelConfig, checks
from keras_vit.tasks.anomaly.report import AnomalyReport
from keras_vit.tasks.anomaly.scores import FALSE_ALARMS, anomaly_map, image_scores, threshold_of
from keras_vit.tasks.anomaly.task import Anomaly
from keras_vit.tasks.base import Batches, Objectives, Task
from keras_vit.tasks.classification.report import Report
from keras_vit.tasks.classification.task import Classification
from keras_vit.tasks.detection.decoding import THRESHOLD, suppressed
from keras_vit.tasks.detection.decoding import decode as decode_boxes
from keras_vit.tasks.detection.metrics import match as match_boxes
from keras_vit.tasks.detection.report import DetectionReport
from keras_vit.tasks.detection.task import Detection
from keras_vit.tasks.metrics import calibration_error
from keras_vit.tasks.multi_label.report import MultiLabelReport
from keras_vit.tasks.multi_label.task import MultiLabel
from keras_vit.tasks.regression.report import RegressionReport
from keras_vit.tasks.regression.task import Regression
from keras_vit.tasks.report import BaseReport, spelled, title_of, write_rows
from keras_vit.tasks.segmentation.report import SegmentationReport
from keras_vit.tasks.segmentation.task import Segmentation

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "multi_label": MultiLabel(),
    "regression": Regression(),
    "segmentation": Segmentation(),
    "detection": Detection(),
    "anomaly": Anomaly(),
}


def task_of(config: ModelConfig) -> Task:
    """Returns the object behind `config.task`, or refuses a name that there is none for."""
    return TASKS[checks.choice("task", config.task, TASKS)]


def choose_task(config: ModelConfig | None, data_task: str | None) -> Task:
    """Returns the model's own task or, if that is plain classification, the data's."""
    if config is not None and config.task != "classification":
        return task_of(config)
    return TASKS[data_task or "classification"]
