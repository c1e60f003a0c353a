"""One file for each thing that a model can learn. Importing a file puts its task in `TASKS`."""

from keras_vit.tasks import multi_label, regression, segmentation
from keras_vit.tasks.autoencoding import unwrapped
from keras_vit.tasks.class_labels import has_imagenet_order, head_indices
from keras_vit.tasks.confusion import Report
from keras_vit.tasks.imitation import Imitation
from keras_vit.tasks.masked import TARGETS, MaskedPatchModel
from keras_vit.tasks.masked_autoencoder import MaskedAutoencoder
from keras_vit.tasks.overlap import SegmentationReport
from keras_vit.tasks.reconstruction import Reconstruction
from keras_vit.tasks.residuals import RegressionReport
from keras_vit.tasks.tag_scores import MultiLabelReport
from keras_vit.tasks.task import Answered, Task, choose_task
from keras_vit.tasks.writing import title_of, write_rows
