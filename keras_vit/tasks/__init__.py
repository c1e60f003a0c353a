"""A folder for each thing that a model can learn. Importing its task puts that in `TASKS`."""

from keras_vit.tasks.base import ModelOutputs, Task, choose_task
from keras_vit.tasks.classification.report import Report
from keras_vit.tasks.multi_label import task as multi_label_task
from keras_vit.tasks.multi_label.report import MultiLabelReport
from keras_vit.tasks.regression import task as regression_task
from keras_vit.tasks.regression.report import RegressionReport
from keras_vit.tasks.report_files import title_of, write_rows
from keras_vit.tasks.segmentation import task as segmentation_task
from keras_vit.tasks.segmentation.report import SegmentationReport
