"""A split's labels, with a type for each kind. `base.Targets` says what each can do."""

from keras_vit.data.targets.anomalies import Anomalies
from keras_vit.data.targets.base import Targets
from keras_vit.data.targets.boxes import Boxes
from keras_vit.data.targets.classes import Classes, Tags
from keras_vit.data.targets.masks import Masks
from keras_vit.data.targets.numbers import Numbers

# The labels that a model of each task learns from.
TARGETS: dict[str, type[Targets]] = {
    "classification": Classes,
    "multi_label": Tags,
    "regression": Numbers,
    "segmentation": Masks,
    "detection": Boxes,
    "anomaly": Anomalies,
}
