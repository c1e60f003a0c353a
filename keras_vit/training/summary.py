"""The lines that end a run or a run of folds: each score, with what is needed to judge it."""

from collections.abc import Iterator, Mapping
from typing import Any

from keras_vit.config import counted
from keras_vit.html import cell_text
from keras_vit.tasks import TASKS, BaseReport, spelled


def of_reports(reports: Mapping[str, BaseReport], metrics: dict[str, Any]) -> list[str]:
    """Describes each split's report. The scores are the run's `metrics`, which are cross-fitted."""
    lines = []
    for split, report in reports.items():
        scores = {name: metrics.get(f"{split}_{name}") for name in _titles(metrics)}
        lines += _describe(split.capitalize(), report, scores, metrics, split == "validation")
    return lines


def of_run(metrics: dict[str, Any]) -> list[str]:
    """Returns the summary in `metrics.json`, or the bare scores of a run that stored none."""
    if "summary" in metrics:
        return metrics["summary"]
    return [
        f"{title}: {cell_text(metrics[key])}{_note(key, metrics)}"
        for key, title in _headlines(metrics, metrics)
    ]


def of_folds(results: dict[str, Any], pooled: BaseReport, metrics: dict[str, Any]) -> list[str]:
    """Describes the spread over folds, and all their validation images. `metrics` are a fold's."""
    lines = []
    for key, title in _headlines(results, metrics):
        mean, std = (cell_text(results[key][name]) for name in ("mean", "std"))
        each = ", ".join(map(cell_text, results[key]["each"]))
        spread = f"{mean} ± {std} over {results['folds']} folds ({each})"
        lines.append(f"{title}: {spread}{_note(key, metrics)}")
    main = pooled.METRICS[0]
    return lines + _describe("Out-of-fold", pooled, {main: getattr(pooled, main)}, metrics, True)


def selection_note(chosen_by: str) -> str:
    """Says what the validation images decided, given a run's `epoch_chosen_by`."""
    if chosen_by == "probe":
        return "preferred the first model to the fine-tuned one, so expect worse on new images"
    how = "through a callback" if chosen_by == "callback" else f"by their {spelled(chosen_by)}"
    return f"chose the epoch {how}, so expect worse on new images"


def _note(key: str, metrics: dict[str, Any]) -> str:
    chosen_by = key.startswith("validation") and metrics.get("epoch_chosen_by")
    return f". These images {selection_note(chosen_by)}." if chosen_by else ""


def _describe(
    subject: str,
    report: BaseReport,
    scores: Mapping[str, float | None],
    metrics: dict[str, Any],
    is_validation: bool,
) -> list[str]:
    lines = []
    for name, score in scores.items():
        if score is None:
            continue
        line = f"{subject} {_titles(metrics).get(name, spelled(name))}: {cell_text(score)}"
        if interval := getattr(report, f"{name}_interval", None):
            line += " (95% interval {} to {})".format(*map(cell_text, interval))
        lines.append(line)
    if lines:
        lines[0] += f" on {counted(report.examples, 'image')}"
        if is_validation and (chosen_by := metrics.get("epoch_chosen_by")):
            lines[0] += f", which {selection_note(chosen_by)}"
    return [*lines, *(f"  {line}" for line in report.highlights())]


def _titles(metrics: dict[str, Any]) -> dict[str, str]:
    """Returns the main metrics of every task, and the one that chose this run's epoch."""
    titles = {name: title for task in TASKS.values() for name, title in task.headlines.items()}
    if chosen_by := metrics.get("epoch_chosen_by"):
        titles.setdefault(chosen_by, spelled(chosen_by))
    return titles


def _headlines(results: dict[str, Any], metrics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the key and the title of each main metric among the results."""
    for split in ("validation", "test"):
        for name, title in _titles(metrics).items():
            if f"{split}_{name}" in results:
                yield f"{split}_{name}", f"{split.capitalize()} {title}"
