"""`training.train`: a recipe from start to report, in a folder that it can resume from."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_vit import data, migrations
from keras_vit.backend import Placement, replicas, tf
from keras_vit.config import checks, counted, warn
from keras_vit.data import SAMPLE, tiles
from keras_vit.models import ImageModel, anomaly_statistics, saved_precision, state_of, weights
from keras_vit.pretraining import MaskedAutoencoder
from keras_vit.training import anomalies, calibration, manifest, probe, summary, sweep
from keras_vit.training.box_probe import BoxProbe
from keras_vit.training.build import Start, starting_model
from keras_vit.training.callbacks import Progress
from keras_vit.training.distillation import teacher_logits
from keras_vit.training.distillation.loop import loop_for
from keras_vit.training.options import Options, verbosity
from keras_vit.training.plan import RunPlan, plan_run, splits_for_recipe
from keras_vit.training.procedures.base import Procedure
from keras_vit.training.procedures.supervised import NormalPatches
from keras_vit.training.recipe import Recipe
from keras_vit.training.report_page import effective_recipe, format_call
from keras_vit.training.results import write_results
from keras_vit.training.run_folder import (
    CHECKPOINT,
    CURVES,
    DECODER,
    HISTORY,
    METRICS,
    MODEL,
    PAGE,
    PREDICTIONS,
    PROBE,
    SKIPPED,
    RunFolder,
)
from keras_vit.training.settings import claim_run_folder


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` returns.

    Attributes:
        model: The model, calibrated, with the weights of the epoch that was kept.
        metrics: The content of `metrics.json`.
        history: Each logged value for each epoch.
        output: The run's folder, if it has one.

    Example:
        >>> run = train("vit_b16", "sample", output="runs/demo")  # doctest: +SKIP
        >>> run.metrics["test_accuracy"]  # doctest: +SKIP
    """

    model: ImageModel
    metrics: dict[str, Any]
    history: dict[str, list[Any]] = dataclasses.field(repr=False)
    output: Path | None


def train(
    model: Start | MaskedAutoencoder = None,
    dataset: data.Dataset | str | os.PathLike[str] = SAMPLE,
    recipe: str | Recipe = "finetune",
    output: str | os.PathLike[str] | None = None,
    *,
    teacher: Any = None,
    unlabelled: Any = None,
    seed: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    checkpoint_minutes: float = 10,
    steps_per_execution: int | None = None,
    jit_compile: bool | str = "auto",
    verbose: int | str = "auto",
    command: str | None = None,
    **overrides: Any,
) -> Run:
    """Trains by a recipe, calibrates the model and tests it. Called again, it resumes.

    The run uses all the devices, as `setup_devices` would choose them. It keeps any distribution
    or precision that is already set, and leaves both as they were. It reseeds the global random
    generators from `seed`.

    Args:
        model: A `ViT`, a `BiT` or a `MaskedAutoencoder`, which is trained in place; anything that
            `from_preset` takes, which gets the recipe's architecture and a head for the data; or
            `None` for the recipe's own model.
        dataset: The result of `data.load`, or anything that it takes.
        recipe: A name from `list_recipes()`, or a `Recipe`.
        output: The folder for the model, the metrics, the settings, the history and the
            pictures. With `None`, nothing is kept on disk.
        teacher: A classifier for the model to learn from, in place of the labels: a model, or the
            name of a preset, a run, a run of folds or an export. A SigLIP or a CLIP without a
            head classifies by the names of the data's classes. Data without labels takes the
            teacher's classes. With a teacher, the default recipe is "distill".
        unlabelled: More images for the teacher to label: anything that `data.load` or
            `data.prepare` takes.
        seed: Decides new weights, the data's order, augmentation and dropout.
        callbacks: Keras callbacks.
        checkpoint_minutes: The longest time between checkpoints. Each epoch ends with one too.
        steps_per_execution: As in `compile`. Defaults to 16 on a TPU, and to 1 elsewhere.
        jit_compile: As in `compile`. On PyTorch, `True` turns on `torch.compile`.
        verbose: 0 is silent, 1 shows a progress bar and 2 a line for each epoch. "auto" is 1
            in a terminal or a notebook, and 2 elsewhere.
        command: What the run's page says was run. By default it is this call.
        **overrides: Fields of the recipe to change, such as `epochs=3`.

    Example:
        >>> run = train(None, "sample", "cifar", steps=2, batch_size=8, verbose=0)
        >>> sorted(run.history)[:3]
        ['accuracy', 'image_size', 'learning_rate']
    """
    placement = Placement.for_run(model)  # First, since JAX must join a cluster before it computes.
    if output is None and placement.devices.hosts > 1:
        raise ValueError("A run on several hosts needs `output`: a folder that they all share.")
    if steps_per_execution is None:
        steps_per_execution = 16 if placement.devices.platform == "tpu" else 1
    compile_options = {
        "steps_per_execution": checks.integer("steps_per_execution", steps_per_execution),
        "jit_compile": jit_compile,
    }
    optional = {"teacher": teacher, "unlabelled": unlabelled}
    folder = None if output is None else RunFolder(output)

    # Plan.
    plan = plan_run(model, dataset, recipe, overrides, seed, teacher, unlabelled, folder)
    if plan.recipe.monitor and plan.dataset.validation is None:
        warn(f"There is no validation split for {plan.recipe.monitor}, so the last epoch is kept.")
    options = Options(
        procedure=plan.procedure,
        distillation=plan.distillation,
        seed=plan.seed,
        placement=placement,
        callbacks=list(callbacks or ()),
        checkpoint_minutes=checks.number("checkpoint_minutes", checkpoint_minutes, 0),
        verbose=verbosity(verbose),
        compile_options=compile_options,
        command=command or format_call(model, dataset, recipe, output, optional, seed, overrides),
    )

    # Build.
    keras.utils.set_random_seed(plan.seed)
    model = starting_model(plan.start, plan.dataset, plan.recipe, plan.procedure, options.say)
    if plan.distillation:
        plan.distillation.teacher.match_student(model)
    placement.adopt(model, saved_precision(model))

    with contextlib.ExitStack() as stack:
        run_folder = folder or RunFolder(stack.enter_context(tempfile.TemporaryDirectory()))
        plan = claim_run_folder(stack.enter_context(run_folder), plan, model, options)
        if plan.is_format_1:
            plan = _ending_as_format_1(plan)

        # Fit and report, unless that has been done.
        if run_folder.has(METRICS):
            options.say(f"The run in {run_folder.path} is already complete.")
            _load_kept(model, run_folder, plan.procedure)
        else:
            run_folder.check_free(CHECKPOINT, MODEL, DECODER, HISTORY, CURVES, PREDICTIONS, PAGE)
            options.say(f"{plan.dataset}\n{placement}")
            with placement.scope():
                if plan.distillation:
                    plan.distillation.teacher.move(placement)
                _fit_skipping_unreadable(model, plan, run_folder, options)

        # Clean up.
        model.compile()  # Replace the run's optimiser, whose learning rate has decayed to zero.
        run_folder.remove(CHECKPOINT)
        run_folder.discard(PROBE)
        if plan.distillation:
            run_folder.discard(teacher_logits.PART)
        metrics = migrations.run_metrics(run_folder.read_json(METRICS))
        history = run_folder.read_json(HISTORY)
    for line in summary.of_run(metrics):
        options.say(line)
    if plan.procedure.task and not replicas.hosts()[0]:
        plan.procedure.task.warn_if_near_chance(plan.dataset, metrics, history)
    state_of(model).measured = weights.digest(model), metrics
    return Run(model, metrics, history, folder.path if folder else None)


def _ending_as_format_1(plan: RunPlan) -> RunPlan:
    """Has the run keep its best epoch, uncalibrated. Its stored recipe does not say so."""
    monitors = () if plan.distillation else plan.procedure.monitors
    fields = migrations.recipe_fields(plan.recipe.monitor or next(iter(monitors), "loss"))
    return dataclasses.replace(plan, recipe=plan.recipe.replace(**fields))


def _fit_skipping_unreadable(
    model: ImageModel, plan: RunPlan, folder: RunFolder, options: Options
) -> None:
    """Fits and tests. If an image becomes unreadable, resumes from the checkpoint without it."""
    dataset = plan.dataset
    while True:
        if dataset.skipped:
            folder.write_json(SKIPPED, dataset.skipped)
        try:
            splits = splits_for_recipe(dataset, plan.recipe)
            recipe, progress = _fit(model, splits, plan, folder, options)
            recipe = effective_recipe(recipe, plan.start, model)
            assert splits.train is not None
            is_new = anomalies.fit_gaussians(
                model, splits.train, splits.validation, recipe, options
            )
            fitted = calibration.calibrate(model, splits.validation, recipe, folder, options)
            if is_new and not fitted:  # Calibration would have saved them.
                anomalies.save_gaussians(model, folder)
            write_results(folder, model, splits, recipe, progress, fitted, options)
            return
        except tf.errors.OpError:
            if replicas.hosts()[1] > 1:  # The other hosts would not restart with this one.
                raise
            if readable := manifest.without_unreadable(dataset):
                dataset = readable
            elif not (plan.distillation and plan.distillation.drop_unreadable(folder)):
                raise


def _fit(
    model: ImageModel, dataset: data.Dataset, plan: RunPlan, folder: RunFolder, options: Options
) -> tuple[Recipe, Progress]:
    """Trains, and loads the kept epoch. The returned recipe has the sweep's learning rate."""
    split, validation, recipe = dataset.train, dataset.validation, plan.recipe
    assert split is not None
    if isinstance(recipe.learning_rate, tuple):
        learning_rate = sweep.best_learning_rate(model, split, recipe, folder, options)
        recipe = recipe.replace(learning_rate=learning_rate)

    replicas.check_batch_size(recipe.batch_size)
    count = len(options.distillation.pool(split) if options.distillation else split)
    extra = f" and {count - len(split):,} more without labels" if count > len(split) else ""
    options.say(
        f"Training {model.config.source or 'a ' + type(model).__name__} "
        f"({model.count_params():,} weights) on {counted(len(split), 'image')} of "
        f"{dataset.name}{extra} at {'x'.join(map(str, model.image_size))}."
    )
    if tile := tiles.tile_size(split, model.config):
        options.say(
            f"The objects are small, so it learns and detects in tiles of {tile[0]}x{tile[1]} "
            "pixels, and on each whole image."
        )
    if isinstance(options.procedure, NormalPatches):
        progress = anomalies.fit_bank(model, split, folder, options)
        _load_kept(model, folder, options.procedure)
        return recipe, progress
    kind = BoxProbe if isinstance(split.targets, data.Boxes) else probe.Probe
    first = kind(model, effective_recipe(recipe, plan.start, model), folder, options)
    logs = first.fit(split, validation) if first.is_wanted() else {}
    if not recipe.linear_probe:
        loop = loop_for(options)(model, split, validation, recipe, folder, options)
        progress = loop.run(Progress(probe=logs, seconds=logs.get("seconds", 0.0)))
    elif logs:
        progress = Progress(epoch=1, history=[logs], best_epoch=1, seconds=logs["seconds"])
    else:
        progress = probe.train_decoder(model, split, validation, recipe, folder, options)
    _load_kept(model, folder, options.procedure)
    if logs and not recipe.linear_probe and first.restore_if_better(validation, progress):
        options.say("Fine-tuning made the model worse, so the first one is kept.")
        _load_kept(model, folder, options.procedure)
    return recipe, progress


def _load_kept(model: ImageModel, folder: RunFolder, procedure: Procedure) -> None:
    if not folder.has(MODEL):
        raise FileNotFoundError(f"The run in {folder.path} has lost its {MODEL}. Use a new folder.")
    saved = folder.file(MODEL)
    with replicas.on_host():
        kept = ImageModel.from_preset(saved)
    model.set_weights(kept.get_weights())
    anomaly_statistics.attach(model, anomaly_statistics.of(kept))
    procedure.restore(folder.file(DECODER).parent)
