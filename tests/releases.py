"""What each release stores under tests/stored, and the calls that made it.

`python -m tests.releases` writes the folder of the current version. Run it on PyTorch, under the
oldest supported Keras, which cannot read the layers of a Keras stem that a newer one saved.
"""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import keras_vit
from keras_vit import (
    BiT,
    MaskedAutoencoder,
    MaskedPatchModel,
    ViT,
    data,
    export,
    plotting,
    training,
)
from keras_vit.models.wrapped import Wrapped
from keras_vit.optimization import Divergence, SharedLossScale, Unweighted
from keras_vit.training import folds, report_page, results
from tests import objects, scenes
from tests.helpers import COLOURS, pixels, tiny, trained

STORED = Path(__file__).with_name("stored")
SIDES = ["left", "middle", "right"]
EXPORTS = ("export.onnx", "export.tflite", "export_saved_model")

# Each run's data, its task and its options. All start from a checkpoint that crops the centre.
RUNS = {
    "classification": ("photos", None, {}),
    "multi_label": ("tags/labels.csv", None, {}),
    "regression": ("prices/labels.csv", "regression", {}),
    "segmentation": ("scenes", "segmentation", {}),
    "scans": ("scans", None, {}),
    "probe": ("photos", None, {"recipe": "linear_probe"}),
    "lora": ("photos", None, {"recipe": "finetune_lora"}),
    "sweep": ("photos", None, {"learning_rate": [1e-3, 1e-2], "dev_fraction": 0.3}),
    "distill": ("photos", None, {"teacher": "teacher.keras", "unlabelled": "data/scenes/images"}),
    "distill_once": ("photos", None, {"teacher": "teacher.keras", "recipe": "distill_once"}),
    "masked": ("photos", None, {"loss": "masked"}),
    "mae": ("photos", None, {"recipe": "mae"}),
    "folds": ("photos", None, {}),
    "detection": ("objects", "detection", {}),
    "anomaly": ("scenes/images", "anomaly", {}),
}


class Interrupt(keras.callbacks.Callback):
    """Counts the steps, and stops the run within its second epoch if it is to."""

    def __init__(self, stops=True):
        super().__init__()
        self.stops, self.steps = stops, 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.stops and (self.epoch, batch) == (1, 1):
            raise KeyboardInterrupt


def train(name, output, callback):
    """Trains or resumes one of `RUNS`, from within a release's folder, and returns its model."""
    source, task, options = RUNS[name]
    columns = {"label_column": ["price", "share"]} if task == "regression" else {}
    columns |= {"label_separator": " "} if name == "multi_label" else {}
    dataset = data.load(Path("data", source), task=task, **columns)
    options = options | {"epochs": 2, "batch_size": 3, "checkpoint_minutes": 0, "verbose": 0}
    options |= {"callbacks": [callback], "output": output}
    if name == "folds":
        folds.train_each(2, "start.keras", dataset, "finetune", **options | {"batch_size": 2})
        return ViT.from_preset(Path(output, "fold_2"))
    return training.train("start.keras", dataset, **options).model


def write_data(root):
    rng = np.random.default_rng(0)
    tags = ["file,labels"]
    for label, (name, colour) in enumerate(zip(SIDES, COLOURS.values(), strict=True)):
        for index in range(4):
            photo = np.clip(rng.normal(colour, 40, (10, 16, 3)), 0, 255).astype("uint8")
            scenes.save(root / f"photos/{name}/{index}.png", photo)
            scan = rng.integers(0, 1365 * (label + 1), (10, 16)).astype("uint16")
            scenes.save(root / f"scans/{'abc'[label]}/{index}.png", scan)
            tags.append(f"../photos/{name}/{index}.png,{name}{' odd' * (index % 2)}")
    (root / "tags").mkdir()
    (root / "tags/labels.csv").write_text("\n".join(tags))
    scenes.scene_folder(root / "scenes", 10)
    scenes.shade_table(root / "prices", 10)
    objects.write_coco(root / "objects", *objects.objects(10, (16, 16), (5, 8)))


def models():
    """Returns models that between them hold every class that can be saved."""

    def one(**settings):
        return trained(tiny(num_layers=1, **settings))

    def fitted(model, labels, *arguments, **options):
        model.compile(*arguments, **options)
        model.fit(pixels(), labels, verbose=0)
        return model

    classes, masks = np.arange(2), scenes.scenes(2, (16, 16))[1]
    boxes = objects.as_array(*objects.objects(2))
    numbers, probabilities = np.array([[3e5, 0.1], [2e5, 0.3]]), np.full((2, 3), 1 / 3)
    regression = tiny(num_layers=1, task="regression", class_names=["price", "share"])
    muon = training.get_recipe("cifar_compact").make_optimizer(1000)
    quantised, resnet = one(), {"depths": (1,), "width": 4, "groups": 2}
    quantised.quantize("int8")
    foreign = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(2, 4, 4)])
    own_head = keras.Sequential(
        [keras.Input((16, 16, 3)), one(num_classes=0), keras.layers.Dense(2, "softmax")]
    )
    return {
        "siglip": one(pooling="attention", cosine_head=True, activation="gelu_tanh"),
        "clip": one(pre_norm=True, patch_bias=False, projection_dim=8, final_norm="after_pooling"),
        "dinov3": one(positions="rope", mlp="gated", registers=2, key_bias=False, layer_scale=1),
        "dinov2": one(mlp="swiglu", pooling="token_and_average", crop_fraction=0.875),
        "deit": one(pooling="distilled", distillation_token=True, positions="fixed"),
        "ablation": one(positions="2d", position_placement="each_block", mlp="locality"),
        "hybrid": one(stem=resnet, patch_size=1, positions="relative", pre_logits_dim=4),
        "keras_stem": one(stem=foreign, patch_size=1),
        "compact": fitted(one(stem={"stages": [[4], [8]]}, patch_size=2), classes, muon),
        "merging": fitted(
            trained(tiny(merge_tokens=(2, 1), lora_rank=2)),
            classes,
            metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2), "accuracy"],
        ),
        "multi_label": fitted(one(multi_label=True), np.ones((2, 3)), training.MomentumSGD(0.1)),
        "student": fitted(
            one(),
            probabilities,
            SharedLossScale(training.AdamW(1e-3)),
            Divergence("softmax", 2.0),
            weighted_metrics=[Unweighted(keras.metrics.KLDivergence())],
        ),
        "regression": trained(fitted(regression, numbers)),
        "segmentation": fitted(one(task="segmentation"), masks),
        "segmentation_iou": fitted(
            one(task="segmentation"), masks, metrics=[keras.metrics.MeanIoU(3)]
        ),
        "detection": fitted(one(task="detection", class_names=SIDES), boxes),
        "quantised": quantised,
        "features": one(variable_size=True).feature_extractor(),
        "own_head": own_head,
        "wrapped": trained(Wrapped(stem=foreign, image_size=16, num_classes=3)),
        "bit": trained(BiT(image_size=16, num_classes=3, **resnet)),
        "masked": trained(MaskedPatchModel(one(num_classes=0))),
        "mae": trained(MaskedAutoencoder(one(num_classes=0), decoder={"num_layers": 1})),
    }


def outputs_of(model):
    """Returns what a stored model gives for fixed images. Masking is random, so it is left out."""
    if isinstance(model, MaskedPatchModel):
        model = model.vit
    if isinstance(model, MaskedAutoencoder):
        restored = model(pixels(), hidden=np.tile(np.arange(16.0), (2, 1)))["predictions"]
        return keras.ops.convert_to_numpy(restored)
    return model.predict_on_batch(pixels(size=getattr(model, "image_size", (16, 16))))


def prediction_rows(model, name):
    """Returns what a run's model makes of files, which it reads and resizes by its own rule."""
    return model.embed(sorted(Path("data", "scans" if name == "scans" else "photos").glob("*/0*")))


def anomaly_scores(model):
    return [*model.anomaly_score("data/photos"), model.anomaly_threshold(0.5)]


def best_boxes(model):
    return [found["boxes"][0] for found in model.detect("data/photos", threshold=0)]


def probabilities_of(model):
    rows = model.classify(sorted(Path("data/photos").glob("*/0*")))
    return [[probability for _, probability in sorted(row)] for row in rows]


@contextlib.contextmanager
def without_pictures():
    """Nothing reads a run's pictures or its page again, and they are most of its size."""
    with (
        mock.patch.object(results, "curves", lambda *_: plotting.new_figure(1, 1)),
        mock.patch.object(results, "predictions", lambda *_: plotting.new_figure(1, 1)),
        mock.patch.object(report_page, "page", lambda *_: "<!doctype html>"),
    ):
        yield


def main():
    (folder := STORED / f"release_{keras_vit.__version__}").mkdir()
    keras.utils.set_random_seed(0)
    expected = {}
    with contextlib.chdir(folder):
        Path("models").mkdir()
        for name, model in models().items():
            model.save(f"models/{name}.keras")
            expected[f"models/{name}"] = outputs_of(model)
        write_data(Path("data"))
        shape = {"num_layers": 1, "crop_fraction": 0.75}
        trained(tiny(**shape, num_classes=0)).save("start.keras")
        (teacher := trained(tiny(**shape, class_names=SIDES), seed=1)).save("teacher.keras")
        expected["exports"] = probabilities_of(teacher)
        for name in EXPORTS:
            export.save(teacher, Path("exports", name))
        for name in RUNS:
            with contextlib.nullcontext() if name == "classification" else without_pictures():
                model = train(name, f"finished/{name}", Interrupt(stops=False))
            expected[f"outputs/{name}"] = outputs_of(model)
            expected[f"answers/{name}"] = prediction_rows(model, name)
            if name in ("classification", "anomaly"):
                expected[f"anomalies/{name}"] = anomaly_scores(model)
            if name == "detection":
                expected["boxes"] = best_boxes(model)
            if name not in ("probe", "anomaly"):  # Those have no steps to be stopped between.
                with contextlib.suppress(KeyboardInterrupt):
                    train(name, f"stopped/{name}", Interrupt())
            if name in ("detection", "anomaly"):
                export.save(model, f"exports/{name}.onnx")
        Path("finished/folds/out_of_fold.csv").unlink()  # It names the images by their full paths.
        np.savez_compressed("expected.npz", **expected)
    for empty in sorted(folder.rglob("*"), reverse=True):  # Git would not keep them.
        if empty.is_dir() and not any(empty.iterdir()):
            shutil.rmtree(empty)


if __name__ == "__main__":
    main()
