"""One function for each command."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from typing import Any

from keras_vit import data as datasets
from keras_vit import evaluation, inspection, migrations, outputs, training
from keras_vit import export as exporting
from keras_vit.backend import replicas
from keras_vit.checkpoints import PRESETS, keras_file
from keras_vit.cli import box_files
from keras_vit.cli.predict import open_named
from keras_vit.cli.predict import predict as predict
from keras_vit.config import as_table, checks, counted, fields_of, say, warn
from keras_vit.html import cell_text
from keras_vit.models import ImageModel, zero_shot
from keras_vit.tasks import task_of
from keras_vit.training import folds, self_check, summary
from keras_vit.training.distillation import comparison

_ARCHITECTURE_FLAGS = ("lora_rank", "frozen_blocks", "merge_tokens")
_DATA_OPTIONS = (
    "skip_corrupt",
    "images",
    "file_column",
    "label_column",
    "split_column",
    "label_separator",
    "group_column",
    "class_names",
    "masks",
    "decimal",
)


def data(arguments: Namespace) -> None:
    """Show what is understood of a data set, without training."""
    with contextlib.redirect_stdout(sys.stderr):
        dataset = _load(arguments, task=arguments.task)
    say(str(dataset))
    if isinstance(dataset.targets, datasets.Boxes):
        file = arguments.output or "boxes.png"
        outputs.check([file])
        outputs.write(file, box_files.labelled(next(iter(dataset.splits.values()))).savefig)
        say(f"See in {file} that the boxes lie on their objects.")
    elif arguments.output:
        raise ValueError("--output is for a picture of boxes, so it needs --task detection.")


def train(arguments: Namespace) -> None:
    """Train by a recipe, or resume a run."""
    overrides = _overrides(arguments)
    overrides |= _given(arguments, ("learning_rate", "monitor"))
    if architecture := _given(arguments, _ARCHITECTURE_FLAGS):
        overrides["architecture"] = overrides.get("architecture", {}) | architecture
    _set_up_devices(arguments)
    # Validate the recipe first, because scanning the data can take minutes.
    training.get_recipe(arguments.recipe, **overrides)
    dataset = _load(arguments, task=arguments.task)
    job = (arguments.preset, dataset, arguments.recipe, arguments.output)
    overrides |= _distillation_options(arguments, dataset) | {"command": arguments.command_line}
    if arguments.folds is not None:
        fold_metrics = folds.train_each(arguments.folds, *job, seed=arguments.seed, **overrides)
        if not replicas.hosts()[0]:
            say(folds.summary(fold_metrics, arguments.output))
        return
    run = training.train(*job, seed=arguments.seed, **overrides)
    if replicas.hosts()[0]:
        return
    if arguments.teacher:
        header, rows = comparison.table(run.metrics)
        print(as_table(header, [list(map(cell_text, row)) for row in rows]))
        print(comparison.summary(run.metrics))
    print(f"The model, its metrics and its report.html are in {run.output}")


def _distillation_options(arguments: Namespace, dataset: datasets.Dataset) -> dict[str, Any]:
    """Returns the arguments of `train` for a distillation."""
    teacher, unlabelled = arguments.teacher, arguments.unlabelled
    if arguments.classes and not teacher:
        raise ValueError("--classes are the words for a SigLIP or a CLIP to teach. Add --teacher.")
    if arguments.classes:
        teacher = zero_shot(teacher, arguments.classes, multi_label=dataset.multi_label)
    if teacher and unlabelled:
        options = {"validation_fraction": 0, "skip_corrupt": arguments.skip_corrupt}
        unlabelled = datasets.load(unlabelled, **options)
    return {"teacher": teacher, "unlabelled": unlabelled}


def evaluate(arguments: Namespace) -> None:
    """Measure a model on the test split, or else the validation split, or else all images."""
    if arguments.shots:
        _few_shot(arguments)
        return
    with contextlib.redirect_stdout(sys.stderr):
        model = None if arguments.zero_shot else open_named(arguments.model, None)
        dataset = _load(arguments, validation_fraction=0, **_label_options(model, arguments))
        given = dataset.division.given
        name = next(name for name in ("test", "validation", "train") if name in given)
        split = given[name]
        if model is None:
            model = open_named(arguments.model, dataset.class_names, split.multi_label)
        report = evaluation.evaluate(
            model, split, verbose=sys.stderr.isatty(), views=arguments.views
        )
    provenance = training.provenance_of([model], [split])
    if name == "train" and not provenance:
        warn(
            f"{dataset.name} has no test or validation split, so all its images were measured. "
            "If the model trained on them, this overstates its accuracy."
        )
    images = counted(report.examples, "image" if name == "train" else f"{name} image")
    chosen_by = None if name == "test" else _epoch_chosen_by(arguments.model)
    if chosen_by and provenance.kept_apart(split.images.hashes()).any():
        images += f", which {summary.selection_note(chosen_by)}"
    if report.left_out:
        images += f", without {report.left_out:,} that the model trained on"
    say(json.dumps(report.as_json()) if arguments.json else report.as_text(images))
    if arguments.output:
        report.save(arguments.output)


def _epoch_chosen_by(name: str) -> str | None:
    """Returns the metric by which a run's validation images chose its epoch, if they did."""
    file = keras_file(name)
    if file is None or not (run := training.RunFolder(file.parent)).has("metrics.json"):
        return None
    return migrations.run_metrics(run.read_json("metrics.json")).get("epoch_chosen_by")


def _label_options(model: Any, arguments: Namespace) -> dict[str, Any]:
    """Returns how to read the labels that a model is to be measured against."""
    if model is None or model.config.is_classifier:
        return {}
    is_table = os.path.exists(arguments.data) and not task_of(model.config).is_dense
    columns = arguments.label_column or (model.class_names if is_table else None)
    return {"task": model.config.task, "label_column": columns}


def _few_shot(arguments: Namespace) -> None:
    if arguments.views != 1:
        raise ValueError("--views does not go with --shots, which measures features.")
    if arguments.zero_shot:
        raise ValueError("--zero-shot and --shots are two measures. Ask for one at a time.")
    if exporting.is_export(arguments.model):
        raise ValueError("--shots needs the Keras model, and not its export.")
    if arguments.output:
        raise ValueError("--output does not go with --shots, which has no per-class results.")
    with contextlib.redirect_stdout(sys.stderr):
        dataset, model = _load(arguments), ImageModel.from_preset(arguments.model)
        earlier = training.provenance_of([model], dataset.division.given.values())
        dataset = dataset.divided(dataset.division.after(earlier))
        # With a test split to measure on, no training image needs to be held out.
        train = (dataset.test and dataset.full_train) or dataset.train
        test = dataset.test or dataset.validation
        table = evaluation.few_shot_table(
            model, train, test, arguments.shots, verbose=sys.stderr.isatty()
        )
    for shots, accuracies in table.items():
        result = {"accuracy": accuracies.mean(), "examples": len(test or ()), "shots": shots}
        text = f"{shots}-shot accuracy: {accuracies.mean():.4f} ± {accuracies.std():.4f}"
        print(json.dumps(result) if arguments.json else f"{text} over {len(accuracies)} seeds")


def audit(arguments: Namespace) -> None:
    """Find likely wrong labels, and copies, without training."""
    with contextlib.redirect_stdout(sys.stderr):
        dataset = _load(arguments, task=arguments.task, validation_fraction=0)
        report = evaluation.audit(dataset, arguments.preset, arguments.output)
    if arguments.json:
        print(json.dumps({"suspects": report.suspects, "duplicates": report.duplicates}))
    else:
        say(f"{report}\nOpen {os.path.join(arguments.output, 'audit.html')}")


def search(arguments: Namespace) -> None:
    """Find photos in a folder by an example, or by words."""
    options = {name: getattr(arguments, name) for name in ("like", "text", "preset", "top_k")}
    with contextlib.redirect_stdout(sys.stderr):
        hits = evaluation.search(arguments.folder, **options)
    for image, score in hits:
        if arguments.json:
            say(json.dumps({"image": image, "score": score}))
        else:
            say(f"{score:6.3f}  {image}")


def inspect(arguments: Namespace) -> None:
    """Draw what a ViT does with images, on one HTML page."""
    model = ImageModel.from_preset(arguments.model)
    print(f"Open {inspection.write_page(model, arguments.images, arguments.output)}")


def export(arguments: Namespace) -> None:
    """Write a model as ONNX, LiteRT, a SavedModel or a folder for the hub, and check it."""
    options = {name: getattr(arguments, name) for name in ("format", "int8", "merge_tokens")}
    if sys.stderr.isatty():
        print("Converting and checking. For B/16 that takes about a minute.", file=sys.stderr)
    if arguments.calibration:
        options["images"] = datasets.load(arguments.calibration, validation_fraction=0)
    result = exporting.save(arguments.model, arguments.file, **options)
    print(f"Wrote {result.path}. Its outputs are {result.error:.3%} away from the Keras model's.")
    if result.agreement is not None:
        print(f"It agrees with the model on {result.agreement:.1%} of the images.")
    if json.loads(result.description.read_text()).get("uses_tiles"):
        print("It reads one tile. `export.load` cuts a photo into tiles, as your own program must.")
    print(f"It is described in {result.description}")


def vtab(arguments: Namespace) -> None:
    """Fine-tune and test on the 19 tasks of VTAB-1k, or resume that."""
    _set_up_devices(arguments)
    options = {name: getattr(arguments, name) for name in ("tasks", "data_dir", "seed")}
    print(evaluation.vtab(arguments.model, arguments.output, **options, **_overrides(arguments)))


def scaling(arguments: Namespace) -> None:
    """Train models on fractions of a data set, and plot accuracy against compute and data."""
    _set_up_devices(arguments)
    options = {name: getattr(arguments, name) for name in ("fractions", "recipe", "seed")}
    rows = evaluation.scaling_study(
        arguments.models, _load(arguments), arguments.output, **options, **_overrides(arguments)
    )
    cells = [
        (row["model"], row["images"], f"{row['training_flops']:.3g}", f"{row['accuracy']:.4f}")
        for row in rows
    ]
    print(as_table(("model", "images", "training FLOPs", "accuracy"), cells))
    print(f"The figure and the results are in {arguments.output}")


def _load(arguments: Namespace, **options: Any) -> datasets.Dataset:
    flags = {name: value for name, value in vars(arguments).items() if name in _DATA_OPTIONS}
    if (flags := flags | options).get("label_column") == [""]:  # The flag takes several.
        flags["label_column"] = ""
    source = datasets.SAMPLE if arguments.data is None else arguments.data
    return datasets.load(source, layout=arguments.data_layout, **flags)


def _set_up_devices(arguments: Namespace) -> None:
    """Without one of these flags, each run chooses for itself."""
    layout, precision, cluster = arguments.layout, arguments.precision, arguments.cluster
    if layout or cluster or precision != "auto":
        training.setup_devices(layout, precision, cluster=cluster, verbose=False)


def _overrides(arguments: Namespace) -> dict[str, Any]:
    overrides = dict(arguments.set) | _given(arguments, ("image_size", "epochs", "batch_size"))
    checks.known_arguments(overrides, fields_of(training.get_recipe()), "A recipe")
    return overrides


def _given(arguments: Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns those of the flags that the user passed."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def check(_: Namespace) -> None:
    """Print versions and devices, and try a small fit, save and reload on them."""
    for line in self_check.lines():
        say(line)


def presets(_: Namespace) -> None:
    """List the presets, with their published ImageNet accuracy."""
    rows = []
    for name, preset in PRESETS.items():
        config = preset.config()
        size, classes = config.image_size[0], config.num_classes
        licence = preset.repository and preset.licence  # It covers the weights, if there are any.
        rows.append((name, size, classes, preset.top1, licence, preset.repository))
    print(as_table(("preset", "size", "classes", "top-1", "licence", "weights"), rows))


def recipes(arguments: Namespace) -> None:
    """List the recipes, or show one."""
    if arguments.name:
        print(training.get_recipe(arguments.name))
        return
    columns = ("preset", "epochs", "steps", "batch_size", "optimizer", "loss")
    rows = [
        (name, *(getattr(training.get_recipe(name), column) for column in columns))
        for name in training.list_recipes()
    ]
    print(as_table(("recipe", *columns), rows))
