"""Cross-validation: a run for each fold, and each image's out-of-fold prediction."""

import os
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from keras_vit import data
from keras_vit.backend import Placement
from keras_vit.config import checks, fields_of, say
from keras_vit.inference import outputs_for_batches
from keras_vit.models import measure
from keras_vit.tasks import BaseReport, Batches, task_of, write_rows
from keras_vit.training import calibration, manifest
from keras_vit.training.build import disambiguate_preset, is_random
from keras_vit.training.named_recipes import get_recipe
from keras_vit.training.options import verbosity
from keras_vit.training.provenance import provenance_of
from keras_vit.training.recipe import is_self_supervised
from keras_vit.training.run_folder import FOLDS, RunFolder
from keras_vit.training.stored_split import split_for_run
from keras_vit.training.summary import of_folds
from keras_vit.training.train import Run, train

_OUT_OF_FOLD = "out_of_fold.csv"


def train_each(
    count: int,
    start: str | None,
    dataset: data.Dataset,
    recipe: str,
    output: str | os.PathLike[str],
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Trains or resumes `fold_1` and so on, and returns the content of `folds.json`."""
    checks.integer("--folds", count, 2)
    Placement.for_run(start)  # The hosts must join their cluster before they share the folder.
    if not dataset.class_names:
        raise ValueError(f"Folds need labels to measure against, and {dataset.name} has none.")
    if dataset.task == "anomaly":
        raise ValueError("A run for anomalies holds out each normal image in turn. Drop --folds.")
    fields = {key: value for key, value in options.items() if key in fields_of(get_recipe())}
    resolved = get_recipe(recipe, **fields)
    if is_self_supervised(resolved):
        raise ValueError("Folds measure a model against labels, and this recipe learns without.")
    start = disambiguate_preset(start, output)
    if "preset" in options:
        options["preset"] = disambiguate_preset(options["preset"], output)
    folds = dataset.folds(count, seed)
    checkpoint = None if is_random(start, resolved) else start or options.get("preset")
    earlier = provenance_of([checkpoint, options.get("teacher")], dataset.division.given.values())
    fold_folders = [RunFolder(Path(output, f"fold_{n}")) for n in range(1, count + 1)]
    folds = [split_for_run(x, earlier, place) for x, place in zip(folds, fold_folders, strict=True)]
    if any(fold.validation is None for fold in folds):
        raise ValueError(
            f"The starting model or the teacher has trained on so many images of {dataset.name} "
            f"that too few are left to score {count} folds. Start from the preset that it did."
        )
    with RunFolder(output) as folder:
        folder.claim({"recipe": {}, "folds": count, "seed": seed}, lambda saved: saved)
        folder.check_free(_OUT_OF_FOLD)
        if not any(fold_folder.has_work() for fold_folder in fold_folders):
            for fold_folder, fold in zip(fold_folders, folds, strict=True):
                # Record every fold now, so that they stay disjoint if an image is lost later.
                manifest.record(fold_folder, fold)

        metrics, reports, rows = defaultdict(list), [], []
        for number, (fold_folder, fold) in enumerate(zip(fold_folders, folds, strict=True), 1):
            if verbosity(options.get("verbose", "auto")):
                say(f"Fold {number} of {count}")
            indices = fold.division.drawn.tolist()  # Name images without paths.
            is_pending = not fold_folder.has_work() and manifest.lists_files(fold_folder)
            if is_pending and not manifest.stored_dataset(fold_folder, fold):
                raise ValueError(f"{folder.path} holds folds of other data. Choose another folder.")
            run = train(start, fold, recipe, fold_folder.path, seed=seed, **options)
            if not folder.has(FOLDS):
                folder.write_json(FOLDS, {})  # This makes `folder.has_work()` true.
            for name, value in run.metrics.items():
                if name.startswith(("validation_", "test_")) and not name.endswith("_examples"):
                    metrics[name].append(value)
            fold = manifest.stored_dataset(fold_folder, fold) or fold
            split = (manifest.without_unreadable(fold) or fold).validation
            assert split is not None
            images = split.paths or indices
            reports.append(_out_of_fold_report(run, split))
            for image, row in zip(images, reports[-1].rows(), strict=True):
                rows.append({"image": image, "fold": number, **row})

        folder.change(lambda: write_rows(folder.path / _OUT_OF_FOLD, rows))
        results: dict[str, Any] = {"folds": count}
        for name, values in metrics.items():
            if len(values) < count:  # A fold with one class has no AUC.
                continue
            spread = {"mean": statistics.fmean(values), "std": statistics.stdev(values)}
            results[name] = spread | {"each": values}
        results["summary"] = of_folds(results, reports[0].pooled(reports), run.metrics)
        folder.write_json(FOLDS, results)
    return results


def _out_of_fold_report(run: Run, split: data.Split) -> BaseReport:
    model, temperature = run.model, run.metrics.get("temperature")
    outputs: Batches = outputs_for_batches(model, data.prepare(split, model), verbose=False)
    if temperature and not task_of(model.config).is_dense:
        outputs = calibration.cross_fitted(model, split, outputs, temperature)
    return measure(model, model.config, split, outputs)


def summary(results: dict[str, Any], output: object) -> str:
    """Formats the result of `train_each` for the terminal."""
    files = f"The folds' runs, {FOLDS} and {_OUT_OF_FOLD} are in {output}"
    return "\n".join([*results["summary"], files])
