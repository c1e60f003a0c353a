"""Runs a recipe's epochs with `fit`, resuming from the folder's checkpoint if there is one."""

import dataclasses
import math
import numbers
import time
from typing import Any

import keras
import numpy as np

from keras_vit.backend import TFDataset, replicas, tf
from keras_vit.config import ModelConfig, warn
from keras_vit.data import Augmenter, Split, pipeline, tiles
from keras_vit.inference import outputs_for_batches
from keras_vit.models import ImageModel, measure, named_weights, saved_precision
from keras_vit.optimization import lasting_state
from keras_vit.tasks import Objectives
from keras_vit.training.build import training_changes
from keras_vit.training.callbacks import (
    Averaging,
    Checkpointer,
    Progress,
    RunCallbacks,
    TimeLeft,
    check_finite,
    restores_best_weights,
)
from keras_vit.training.options import Options
from keras_vit.training.recipe import Recipe
from keras_vit.training.run_folder import CHECKPOINT, HISTORY, MODEL, RunFolder


class Loop:
    """One run at one learning rate. It leaves the kept epoch's model in the folder."""

    def __init__(
        self,
        model: ImageModel,
        train: Split,
        validation: Split | None,
        recipe: Recipe,
        folder: RunFolder,
        options: Options,
    ) -> None:
        # Drop targets that the procedure ignores, since masks would restrict the augmentation.
        if not train.targets.suit_a_classifier and options.procedure.task is None:
            train, validation = train.without_labels(), validation and validation.without_labels()
        train = tiles.for_training(train, model.config)
        self.model, self.train, self.recipe = model, train, recipe
        self.folder, self.options = folder, options
        self.updates_per_epoch = math.ceil(len(train) / recipe.batch_size)
        if recipe.steps:  # A pass over little data is too short to validate and save after.
            self.updates_per_epoch = max(self.updates_per_epoch, min(100, recipe.steps // 10))
        self.updates = recipe.steps or (recipe.epochs or 0) * self.updates_per_epoch
        self.epochs = math.ceil(self.updates / self.updates_per_epoch)
        self.device_batch = recipe.batch_size // recipe.accumulation
        if recipe.warmup >= self.updates:
            warn(
                f"The run's {self.updates} updates end within its warm-up of {recipe.warmup:g}. "
                "For a run this short, set `warmup=0.1`."
            )

        keras.utils.set_random_seed(options.seed)
        # `network` is the model on the run's devices, and may be a copy. `training_model` is what
        # `fit` sees: the network, or a pre-training model around it.
        self.network = options.placement.place(model, **training_changes(recipe))
        self.training_model = options.procedure.training_model(self.network, recipe)
        self.optimizer = recipe.make_optimizer(self.updates)
        loss, metrics, weighted = self._objectives()
        self.training_model.compile(
            self.optimizer,
            loss,
            metrics=metrics,
            weighted_metrics=weighted,
            **options.compile_options,
        )
        self.training_model.optimizer.build(self.training_model.trainable_variables)
        self.validation: TFDataset = validation and self._validation_batches(validation)
        self.validation_split = validation
        self.progress = Progress()
        # It scores each epoch, for a sweep too, but picks the epoch only if the recipe names it.
        self.monitor = recipe.monitor or next(iter(options.procedure.monitors), "loss")
        self.required_metrics = [self.monitor]  # Validation metrics that every epoch must log.

    def _objectives(self) -> Objectives:
        return self.options.procedure.objectives(self.model.config, self.recipe, self.train)

    def _validation_batches(self, split: Split) -> TFDataset:
        return pipeline.prepare(split, self.training_model, self.device_batch)

    def run(self, start: Progress | None = None) -> Progress:
        """Trains until the last epoch, or until a callback stops the training."""
        self.progress = start or self.progress
        if self.folder.has(CHECKPOINT):
            self.progress = Progress(**self.folder.read_checkpoint(self._variables()))
            position = f"batch {self.progress.batch:,} of epoch {self.progress.epoch + 1}"
            self.options.say(f"Resuming after {position}.")
            return self._train()
        variables = self.model.variables if self.network is self.model else []
        initial_values = [np.array(replicas.to_host(variable)) for variable in variables]
        try:
            return self._train()
        except BaseException:
            if not self.folder.has(CHECKPOINT):  # A retry starts over, so undo the updates.
                for variable, value in zip(variables, initial_values, strict=True):
                    variable.assign(value)
            raise

    def _train(self) -> Progress:
        progress, options = self.progress, self.options
        self.started = time.monotonic() - progress.seconds

        interval = 60 * options.checkpoint_minutes
        parts = self.optimizer.accumulation
        checkpointer = Checkpointer(progress, self._checkpoint, interval, options.seed, parts)
        averaging = Averaging(self.optimizer)
        params = {"epochs": self.epochs, "verbose": options.verbose}
        callbacks = RunCallbacks(
            [checkpointer, averaging, TimeLeft(self._later_work, options.say), *options.callbacks],
            add_history=True,
            add_progbar=options.verbose > 0,
            model=self.training_model,
            steps=self._steps().stop,
            **params,
        )
        if progress.epoch < self.epochs and Augmenter(self.recipe.augment).layers:
            # Build the loss now. Keras reads batches for that, which advances the layers' seeds.
            self.training_model.fit(self._batches(), epochs=0, verbose=0)
        callbacks.begin()
        while progress.epoch < self.epochs and not progress.stopped:
            callbacks.set_params(params | {"steps": len(self._steps())})
            with replicas.tracing_quietly():
                self.training_model.fit(
                    self._batches(),
                    validation_data=self.validation,
                    initial_epoch=progress.epoch,
                    epochs=progress.epoch + 1,
                    callbacks=callbacks,
                    shuffle=False,
                )
            logs = checkpointer.logs
            missing = [name for name in self.required_metrics if f"val_{name}" not in logs]
            if self.validation is not None and missing:
                headlines = getattr(options.procedure.task, "headlines", ())
                missing += [x for x in headlines if x not in missing and f"val_{x}" not in logs]
                logs = logs | self._measure(missing)
            if self.model.count_params() > 20e6:  # Writing this much is a noticeable pause.
                options.say("Saving the run.")
            self._end_epoch(logs)
            averaging.use(False)
            self._checkpoint()
            self.folder.write_json(HISTORY, progress.by_key())
        callbacks.end(progress.history[-1])
        return progress

    def _steps(self) -> range:
        """The micro-batches that remain in this epoch."""
        remaining = self.updates - self.progress.epoch * self.updates_per_epoch
        updates = min(self.updates_per_epoch, remaining)
        accumulation = self.optimizer.accumulation
        return range(self.progress.batch * accumulation, updates * accumulation)

    def _image_size(self, epoch: int) -> tuple[int, int]:
        sizes = self.recipe.curriculum
        curriculum_epochs = int(self.recipe.curriculum_fraction * self.epochs) if sizes else 0
        if epoch < curriculum_epochs:
            return sizes[epoch * len(sizes) // curriculum_epochs]
        return self.model.image_size

    def _later_work(self) -> tuple[float, float]:
        """Estimates the later epochs and all validation, in steps and compilations like these.

        A step's cost follows the image's area, and a forward pass alone costs a third of it.
        """
        now, per_epoch = self.progress.epoch, self.updates_per_epoch * self.optimizer.accumulation
        areas = [math.prod(self._image_size(epoch)) for epoch in range(now, self.epochs)]
        steps = len(self.validation_split or ()) / self.device_batch / 3
        validation = len(areas) * steps * math.prod(self.model.image_size)
        compilations = len(set(areas)) - 1 + (1 / 3 if validation else 0)
        return (per_epoch * sum(areas[1:]) + validation) / areas[0], compilations

    def _batches(self) -> TFDataset:
        """The rest of this epoch, which depends only on the seed, the epoch and the step."""
        config = self.training_model.config.replace(
            image_size=self._image_size(self.progress.epoch)
        )
        return self._augmented_batches(config, self._steps())

    def _augmented_batches(self, config: ModelConfig, steps: range) -> TFDataset:
        seed = tf.constant([self.options.seed, self.progress.epoch], tf.int64)
        return pipeline.batches(
            self.train,
            config,
            self.device_batch,
            Augmenter(self.recipe.augment, hash((self.options.seed, self.progress.epoch))),
            tf.data.Dataset.from_tensors(seed),
            steps,
            self.recipe.batch_size if self.recipe.epochs else None,
        )

    def _end_epoch(self, logs: dict[str, Any]) -> None:
        """Adds an epoch to the history, and saves its model if that is the one to keep so far."""
        progress = self.progress
        entry = {
            key: float(value) for key, value in logs.items() if isinstance(value, numbers.Real)
        }
        entry["learning_rate"] = float(keras.ops.convert_to_numpy(self.optimizer.learning_rate))
        entry["image_size"] = self._image_size(progress.epoch)[0]
        entry["seconds"] = time.monotonic() - self.started
        entry["updates"] = min((progress.epoch + 1) * self.updates_per_epoch, self.updates)
        progress.history.append(entry)
        progress.epoch, progress.batch, progress.partial = progress.epoch + 1, 0, {}
        progress.stopped = bool(self.training_model.stop_training)

        score = None
        if self.validation is not None:
            sign = self.options.procedure.monitors.get(self.monitor, -1)  # -1 if lower is better.
            score = sign * entry[f"val_{self.monitor}"]
        if self._keeps_epoch(score):
            progress.best_epoch, progress.best_score = progress.epoch, score
            # Save a copy without the training-only settings, or the optimiser's large state.
            reset = {key: getattr(self.model.config, key) for key in training_changes(self.recipe)}
            with replicas.on_host():
                copy = self.network.reconfigure(dtype=saved_precision(self.model), **reset)
                self.folder.write(MODEL, copy.save)
            for name, save in self.options.procedure.extra_files(self.training_model).items():
                self.folder.write(name, save)

    def _keeps_epoch(self, score: float | None) -> bool:
        """The latest epoch is kept, unless the user has asked for the best."""
        if self.recipe.monitor and score is not None:
            return self.progress.best_score is None or score >= self.progress.best_score
        if pickers := list(filter(restores_best_weights, self.options.callbacks)):
            epoch = self.progress.epoch - 1
            return all(x.best_weights is None or x.best_epoch == epoch for x in pickers)
        # A model that has learned from small images alone is often worse than the probe.
        was_small = self._image_size(self.progress.epoch - 1) != self.model.image_size
        return self.progress.stopped or not (was_small and self.progress.probe)

    def _measure(self, names: list[str]) -> dict[str, float]:
        """Takes the metrics that `fit` does not log from the task's report."""
        split = self.validation_split
        assert split is not None
        batches = pipeline.prepare(split, self.training_model, self.device_batch)
        outputs = outputs_for_batches(self.training_model, batches, verbose=False)
        report = measure(self.training_model, self.training_model.config, split, outputs)
        logs = {f"val_{name}": getattr(report, name) for name in names}
        if None in logs.values():
            raise ValueError(
                f"The validation images all have one label, so {self.monitor} cannot be measured. "
                "Choose another `monitor`, or a larger validation split."
            )
        self.options.say(" - ".join(f"{key}: {value:.4f}" for key, value in logs.items()))
        return logs

    def _variables(self) -> dict[str, keras.Variable]:
        """The weights, the optimiser's state and the seeds, by their names in a checkpoint."""
        model = self.training_model
        names = {id(weight): name for name, weight in named_weights(model).items()}
        others = [weight for weight in model.weights if id(weight) not in names]
        names |= {id(weight): f"other/{i}" for i, weight in enumerate(others)}  # A Keras stem's.
        seeds = [v for v in model.non_trainable_variables if id(v) not in names]
        # In float16, Keras wraps our optimiser in one that scales the loss.
        inner = {id(v) for v in self.optimizer.variables}
        loss_scale = [v for v in model.optimizer.variables if id(v) not in inner]
        return {
            **{f"weights/{names[id(weight)]}": weight for weight in model.weights},
            **{f"{kind}/{names[id(w)]}": v for w, kind, v in lasting_state(self.optimizer)},
            "iterations": self.optimizer.iterations,
            **{f"random/{i}": variable for i, variable in enumerate(seeds)},
            **{f"loss_scale/{i}": variable for i, variable in enumerate(loss_scale)},
        }

    def _checkpoint(self) -> None:
        check_finite(self.training_model.trainable_variables, self.progress.epoch)
        self.progress.seconds = time.monotonic() - self.started
        self.folder.write_checkpoint(self._variables(), dataclasses.asdict(self.progress))
