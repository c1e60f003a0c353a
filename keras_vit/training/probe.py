"""The linear probe: one pass embeds the images, and the head is fitted to their features.

It is a run's first model, which fine-tuning goes on from (arXiv 2202.10054), or else its only one.
"""

import functools
import shutil
import time

import numpy as np

from keras_vit.backend import replicas
from keras_vit.checkpoints import WITH_TEXT
from keras_vit.config import counted
from keras_vit.data import Classes, Split, holdout
from keras_vit.html import cell_text
from keras_vit.models import ImageModel, head_of, kernel_from_names
from keras_vit.outputs import OWN
from keras_vit.tasks import task_of
from keras_vit.training import features, linear_head
from keras_vit.training.build import is_random
from keras_vit.training.callbacks import Logs, Progress
from keras_vit.training.linear_head import Examples, Head, Objective
from keras_vit.training.loop import Loop
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import CHECKPOINT, MODEL, PROBE, RunFolder

_HEAD, _RECORD = "head.npz", "probe.json"
_MOST_IMAGES = 10_000  # Of a split. More would delay fine-tuning, and add little to its start.
_MOST_OUTPUTS = 2000  # Beyond this, those images are too few for each class.
# Fine-tuning starts from the probe's logits times this, which keeps its predicted classes.
# Unscaled, they fit the training images too well to leave much of a gradient.
_LOGIT_SCALE = 0.3
_CRITICAL_Z = 1.96


class Probe:
    """A model's probe. Its files stay in a part of the run's folder until the run is complete."""

    def __init__(
        self, model: ImageModel, recipe: Recipe, folder: RunFolder, options: Options
    ) -> None:
        self.model, self.recipe, self.folder, self.options = model, recipe, folder, options

    def is_wanted(self) -> bool:
        """Whether the recipe asks for it, and the model has a head that would gain from it."""
        if self.options.procedure.task is None or self.options.distillation:
            return False
        if not self._suits_model():
            return False
        if self.recipe.linear_probe or self.folder.has(f"{OWN}/{PROBE}/{_RECORD}"):
            return True
        if not self.recipe.probe_first or self.folder.has(CHECKPOINT):
            return False
        config, kernel = self.model.config, self.model.get_layer("head").kernel
        if config.num_classes > _MOST_OUTPUTS or is_random(self.model, self.recipe):
            return False
        has_new_output = not replicas.to_host(kernel).any(axis=0).all()
        return kernel.trainable and (has_new_output or getattr(config, "cosine_head", False))

    def _suits_model(self) -> bool:
        return not task_of(self.model.config).is_dense

    def fit(self, train: Split, validation: Split | None) -> Logs:
        """Saves the probe as the run's model, readies the head to go on, and returns the logs."""
        self.train = train
        with self.folder.part(PROBE) as part:
            if not part.has(_RECORD):
                started = time.monotonic()
                logs = self._fit_head(train, validation, part)
                logs["seconds"] = time.monotonic() - started
                part.write_json(_RECORD, {"logs": logs, "is_kept": False})
                if not self.recipe.linear_probe:
                    scores = self._scores(logs)
                    self.options.say(
                        f"A first model is saved{scores}. Fine-tuning goes on from it."
                    )
            with np.load(part.file(_HEAD)) as head:  # The first host's, and as on resuming.
                weights = [self._scale() * weight for weight in head.values()]
            self.model.get_layer("head").set_weights(weights)
            return part.read_json(_RECORD)["logs"]

    @functools.cached_property
    def objective(self) -> Objective:
        """The run's loss."""
        return _objective(self.model, self.recipe, self.train)

    def _scale(self) -> float:
        return _LOGIT_SCALE if self.objective.kind == "softmax" else 1

    def _sample(self, split: Split) -> Split:
        if self.recipe.linear_probe or len(split) <= _MOST_IMAGES:
            return split
        return split.subset(np.random.RandomState(0).permutation(len(split))[:_MOST_IMAGES])

    def _fit_head(self, train: Split, validation: Split | None, part: RunFolder) -> Logs:
        """Fits and saves the first model, and returns its logs."""
        train, verbose = self._sample(train), self.options.verbose == 1
        self.options.say(f"Fitting the head to the features of {counted(len(train), 'image')}.")
        placed = self.options.placement.place(self.model)
        examples = features.cached(placed, train, verbose)
        folds = holdout.quick_folds(train, linear_head.FOLDS, self.options.seed)
        head = linear_head.fit(examples, self.objective, folds, self._prior(examples))
        self._save(list(head), part)

        placed.compile()
        logs = features.logs_of(placed, head, examples)
        if validation:
            held_out = features.cached(placed, self._sample(validation), verbose)
            logs |= {f"val_{k}": x for k, x in features.logs_of(placed, head, held_out).items()}
        return logs

    def _save(self, head: list[np.ndarray], part: RunFolder) -> None:
        with replicas.on_host():
            first = self.model.reconfigure()
            first.get_layer("head").set_weights(head)
            part.write(MODEL, first.save)
        part.write(_HEAD, lambda path: np.savez(path, *head))
        self._save_as_run_model(part)

    def _save_as_run_model(self, part: RunFolder) -> None:
        self.folder.write(MODEL, functools.partial(shutil.copyfile, part.path / MODEL))

    def _headlines(self, logs: Logs) -> dict[str, str]:
        titles = task_of(self.model.config).headlines
        return {name: title for name, title in titles.items() if f"val_{name}" in logs}

    def _scores(self, logs: Logs) -> str:
        scores = [f"{x} of {cell_text(logs[f'val_{k}'])}" for k, x in self._headlines(logs).items()]
        return f", with a validation {' and '.join(scores)}" if scores else ""

    def _prior(self, examples: Examples) -> np.ndarray:
        """Returns what the head knows already, or else what a text tower makes of the names."""
        config = self.model.config
        kernel = replicas.to_host(self.model.get_layer("head").kernel)
        has_words = config.family in WITH_TEXT and config.is_classifier
        if kernel.any() or not (has_words and config.class_names and self.recipe.preset):
            return kernel
        try:
            from_names = kernel_from_names(self.recipe.preset, config.class_names)
        except (ImportError, OSError, ValueError):  # There is no tokeniser, or no text tower.
            return kernel
        if from_names.shape != kernel.shape:
            return kernel
        self.options.say("The head starts from the names of the classes.")
        return from_names / np.linalg.norm(examples.features, axis=1).mean()

    def restore_if_better(self, validation: Split | None, progress: Progress) -> bool:
        """Saves the probe as the run's model again, if fine-tuning lost by more than chance."""
        with self.folder.part(PROBE) as part:
            record = part.read_json(_RECORD)
            if not record["is_kept"]:
                if validation is None or not self._is_better(validation, progress, part):
                    return False
                part.write_json(_RECORD, record | {"is_kept": True})
            self._save_as_run_model(part)
        progress.best_epoch = 0
        return True

    def _is_better(self, validation: Split, progress: Progress, part: RunFolder) -> bool:
        """Compares the two models image by image. For accuracy, that is McNemar's test."""
        signs = task_of(self.model.config).monitors
        first, tuned = progress.probe, progress.kept
        gains = [signs[x] * (tuned[f"val_{x}"] - first[f"val_{x}"]) for x in self._headlines(first)]
        if min(gains, default=0) >= 0 and not self.recipe.balance_classes:
            return False
        file = part.file(MODEL)
        with replicas.on_host():
            saved = ImageModel.from_preset(file)
        validation = self._sample(validation)
        excess = self._errors(self.model, validation) - self._errors(saved, validation)
        is_better = bool(excess.sum() > _CRITICAL_Z * np.linalg.norm(excess))
        if not is_better and min(gains, default=0) < 0:
            self.options.say("The first model was ahead only within chance, so the last is kept.")
        return is_better

    def _errors(self, model: ImageModel, split: Split) -> np.ndarray:
        placed = self.options.placement.place(model)
        examples = features.computed(placed, split)
        head = Head(*map(replicas.to_host, placed.get_layer("head").weights))
        return examples.weights * self.objective.errors(head(examples.features), examples.labels)


def _objective(model: ImageModel, recipe: Recipe, split: Split) -> Objective:
    task, config = task_of(model.config), model.config
    class_weights = np.ones(config.num_classes, "float32")
    if recipe.balance_classes:
        assert isinstance(split.targets, Classes)
        for output, weight in split.targets.weights_by_output(config).items():
            class_weights[output : output + 1] = weight
    if (activation := task.activation(config)) is None:
        return Objective("squared", class_weights)
    kind = "sigmoid" if recipe.loss == "sigmoid" else activation
    return Objective(kind, class_weights, recipe.label_smoothing)


def train_decoder(
    model: ImageModel,
    split: Split,
    validation: Split | None,
    recipe: Recipe,
    folder: RunFolder,
    options: Options,
) -> Progress:
    """The probe of a dense task, whose features are too many to keep: the encoder is frozen."""
    frozen = model.reconfigure()
    for layer in frozen.layers:
        layer.trainable = layer in head_of(frozen)
    with folder.part(PROBE) as part:
        progress = Loop(frozen, split, validation, recipe, part, options).run()
        saved = part.file(MODEL)
        with replicas.on_host():
            result = model.reconfigure()
            result.set_weights(ImageModel.from_preset(saved).get_weights())
    folder.write(MODEL, result.save)
    return progress
