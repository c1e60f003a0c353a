"""VTAB-1k: fine-tunes a model on 1,000 images of each of 19 tasks."""

import dataclasses
import os
import statistics
from collections.abc import Sequence
from typing import Any

import keras

from keras_vit import training
from keras_vit.config import checks, create
from keras_vit.data import tfds
from keras_vit.evaluation.vtab_tasks import VTAB_TASKS
from keras_vit.models import ImageModel, as_image_model, state_of
from keras_vit.training import RunFolder, adapted_copy, deciding_fields

_RESULTS = "vtab.json"


@dataclasses.dataclass(frozen=True)
class VTABReport:
    """What `vtab` found. A mean is `None` until all of its tasks have a result.

    Attributes:
        accuracies: Each finished task's top-1 test accuracy.
        failures: Why a task that was tried has no result, such as data to download yourself.

    Example:
        >>> VTABReport({"pets": 0.9}, failures={}).score is None
        True
    """

    accuracies: dict[str, float]
    failures: dict[str, str]

    def _mean(self, names: Sequence[str]) -> float | None:
        is_whole = all(name in self.accuracies for name in names)
        return statistics.fmean(self.accuracies[name] for name in names) if is_whole else None

    @property
    def groups(self) -> dict[str, float | None]:
        """The mean of the natural, the specialized and the structured tasks."""
        return {
            group: self._mean([name for name, task in VTAB_TASKS.items() if task.group == group])
            for group in dict.fromkeys(task.group for task in VTAB_TASKS.values())
        }

    @property
    def score(self) -> float | None:
        """The VTAB score: the plain mean of all 19 tasks."""
        return self._mean(list(VTAB_TASKS))

    def __str__(self) -> str:
        lines = [
            f"{name:22}{self.accuracies[name]:.4f}"
            if name in self.accuracies
            else f"{name:22}{self.failures.get(name, 'not run')}"
            for name in VTAB_TASKS
        ]
        lines += [f"{name:22}{mean:.4f}" for name, mean in self.groups.items() if mean is not None]
        if self.score is None:
            return "\n".join(
                [*lines, f"No VTAB score: {len(self.accuracies)} of 19 tasks are done."]
            )
        return "\n".join([*lines, f"{'VTAB score':22}{self.score:.4f}"])


def vtab(
    model: keras.Model | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    tasks: Sequence[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    verbose: int | str = "auto",
    **overrides: Any,
) -> VTABReport:
    """Fine-tunes a copy of the model on each task, and tests it. Called again, it resumes.

    A task whose data cannot be had is reported, and the others go on.

    Args:
        model: A `ViT`, a `BiT`, any Keras image classifier, or anything that `from_preset` takes.
        output: The folder for `vtab.json`, and for each task's run.
        tasks: Only these tasks, such as "pets" or "clevr_count". Results that the folder holds
            from earlier calls are kept.
        data_dir: Where TFDS keeps its files.
        seed: As for `training.train`.
        verbose: As for `training.train`.
        **overrides: Fields of the recipe "paper_finetune_vtab" to change.

    Example:
        >>> print(vtab("vit_b16_in21k", "runs/vtab", tasks=["pets", "dtd"]))  # doctest: +SKIP
    """
    asked = VTAB_TASKS if tasks is None else [tasks] if isinstance(tasks, str) else tasks
    names = [checks.choice("tasks", name, VTAB_TASKS) for name in asked]
    recipe = training.get_recipe("paper_finetune_vtab", **overrides)
    start = as_image_model(model) if isinstance(model, keras.Model) else model
    # Built once here, a model that cannot work fails before any data is downloaded.
    probe = start if isinstance(start, ImageModel) else ImageModel.from_preset(start)
    probe = adapted_copy(probe, ["a", "b"], recipe)
    identity = {
        "source": probe.config.source,
        "weights": state_of(probe).origin,
        "size": probe.count_params(),
    }
    del probe
    tfds.library()  # Without it, each task would fail alike.

    with RunFolder(output) as folder:
        settings = {"recipe": deciding_fields(recipe), "seed": seed, "model": identity}
        folder.claim(settings, _as_today, results=[_RESULTS])
        saved = folder.read_json(_RESULTS) if folder.has(_RESULTS) else {}
        report = VTABReport(saved.get("accuracies", {}), saved.get("failures", {}))
        for name in names:
            if name in report.accuracies:
                continue
            try:
                dataset = VTAB_TASKS[name].load(name, data_dir)
            except (OSError, ImportError) as error:
                report.failures[name] = str(error)
            else:
                own = (
                    recipe
                    if "augment" in overrides
                    else recipe.replace(augment=VTAB_TASKS[name].augment)
                )
                copy = start
                if isinstance(start, ImageModel):
                    copy = adapted_copy(start, dataset.class_names, own)
                run = training.train(
                    copy, dataset, own, folder.path / name, seed=seed, verbose=verbose
                )
                report.accuracies[name] = run.metrics["test_accuracy"]
                report.failures.pop(name, None)
            means = {"score": report.score, "groups": report.groups}
            folder.write_json(_RESULTS, means | dataclasses.asdict(report))
    return report


def _as_today(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {"recipe": deciding_fields(create(training.Recipe, saved["recipe"]))}
