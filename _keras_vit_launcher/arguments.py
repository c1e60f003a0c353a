"""The commands' arguments. Nothing here may import Keras."""

import argparse
import ast
import contextlib
import importlib.metadata
import json
from typing import Any

LAYOUTS = ("data", "sharded", "tensor")
PRECISIONS = ("auto", "float32", "mixed_bfloat16", "mixed_float16")
TASKS = ("classification", "multi_label", "regression", "segmentation", "detection", "anomaly")
FORMATS = ("onnx", "litert", "saved_model", "transformers", "timm")

_MODEL = "a preset, hf://owner/name, a checkpoint's folder, an .npz, a .keras file or a run folder"
_MERGING = 'tokens that each block merges: a count, one for each block as in 0,8,8, or "gentle"'
_TASK = "whether the labels are classes (the default), numbers, masks or boxes, or mark anomalies"
_VIEWS = "average this many views of each image: 2 adds its mirror, and up to 12 add crops"
_DATA = 'a folder of class folders, a label file, a zip or tar archive, a TFDS name, or "sample"'


def parser() -> argparse.ArgumentParser:
    """Returns the parser. Each command has a function of its name in `keras_vit.cli.commands`."""
    root = argparse.ArgumentParser(
        prog="keras-vit",
        description="Train and run Vision Transformers. KERAS_BACKEND picks the backend.",
    )
    root.add_argument(
        "--version", action="version", version=importlib.metadata.version("keras-vit")
    )
    subparsers = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Any:
        """Adds a command, and returns its `add_argument`."""
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--debug", action="store_true", help="show an error's traceback")
        return sub.add_argument

    add = command("data", "Show what is understood of a data set, without training.")
    add("data", metavar="DATA", help=_DATA)
    add("--task", choices=TASKS, help=_TASK)
    add("--output", metavar="FILE", help="where a few images' boxes are drawn (default: boxes.png)")
    _add_data_arguments(add)

    add = command("train", "Train by a recipe, or resume a run.")
    add("data", metavar="DATA", nargs="?", help=f"{_DATA} (the default)")
    add("--preset", metavar="P", help=f"{_MODEL} (default: the recipe's)")
    add("--recipe", metavar="R", default="finetune", help="see `keras-vit recipes`")
    add("--task", choices=TASKS, help=_TASK)
    add("--folds", metavar="K", type=int, help="cross-validate: train a model for each of K folds")
    add("--learning-rate", metavar="X", type=float, help="the peak rate (default: the recipe's)")
    add("--monitor", metavar="METRIC", help="keep the best epoch by this, and not the last")
    add("--teacher", metavar="MODEL", help="a classifier to learn from, in place of the labels")
    add("--unlabelled", metavar="DATA", help="more images for the teacher to label")
    add("--classes", metavar="NAME", nargs="+", help="what a SigLIP or a CLIP teacher is to teach")
    add("--lora-rank", metavar="N", type=int, help="train only adapters of this rank, and the head")
    add("--frozen-blocks", metavar="N", type=int, help="leave the lowest blocks as they are")
    add("--merge-tokens", metavar="R", type=_merging, help=_MERGING)
    _add_data_arguments(add)
    _add_run_arguments(add)

    add = command("predict", "Predict for images, and for the images in folders.")
    add("model", metavar="MODEL", help=f"{_MODEL}; or an export, or a run of folds")
    add(
        "images", metavar="IMAGE", nargs="+", help="an image, a folder, or a table such as test.csv"
    )
    add("--views", metavar="N", type=int, default=1, help=_VIEWS)
    add("--classes", metavar="NAME", nargs="+", help="classify by these words: SigLIP or CLIP")
    add("--top-k", metavar="N", type=int, default=5)
    add("--csv", metavar="FILE", help="write a row for each image")
    add("--json", action="store_true", help="print a line of JSON for each image")
    add(
        "--images", dest="image_folder", metavar="DIR", help="a table's images (default: beside it)"
    )
    add("--file-column", metavar="NAME", help="a table's column of file names")
    add("--sample-submission", dest="sample", metavar="FILE", help="default: one beside the table")
    add("--probabilities", action="store_true", help="for a table, write these in place of labels")
    add("--output", metavar="DIR", help="write and draw masks, boxes or heat maps")
    add("--threshold", metavar="X", type=float, help="a box's least score (default: 0.5)")
    summary = "the share of normal images that is marked as anomalous (default: 0.05)"
    add("--false-alarms", metavar="X", type=float, help=summary)
    add("--coco", metavar="FILE", help="COCO annotations, whose ids the written boxes are to have")
    add(
        "--tiles",
        action=argparse.BooleanOptionalAction,
        help="whether to look for masks or boxes in tiles (default: as the image's size needs)",
    )

    add = command(
        "evaluate",
        "Measure a model on the test split, or else the validation split, or else all images.",
    )
    add("model", metavar="MODEL", help=f"{_MODEL}; or an export, or a run of folds")
    add("data", metavar="DATA", help=_DATA)
    add("--views", metavar="N", type=int, default=1, help=_VIEWS)
    add("--shots", metavar="N", type=int, nargs="+", help="few-shot accuracy instead")
    add("--zero-shot", action="store_true", help="classify by the classes' names: SigLIP or CLIP")
    add(
        "--output",
        metavar="DIR",
        help="write each image's prediction, each class's result, and pictures of the worst",
    )
    add("--json", action="store_true", help="print JSON")
    _add_data_arguments(add)

    add = command("audit", "Find likely wrong labels, and copies, without training.")
    add("data", metavar="DATA", help=_DATA)
    add("--output", metavar="DIR", required=True, help="the folder for the tables and the page")
    add(
        "--preset",
        metavar="P",
        help="what embeds the images (default: dinov2_s14)",
    )
    add("--task", choices=TASKS, help=_TASK)
    add("--json", action="store_true", help="print JSON")
    _add_data_arguments(add)

    add = command("search", "Find photos in a folder by an example, or by words.")
    add("folder", metavar="FOLDER")
    add("--like", metavar="IMAGE", help="an example")
    add("--text", metavar="WORDS", help='or words, such as "a dog on a beach"')
    add("--preset", metavar="P", help="default: dinov2_s14 for an example, siglip_b16 for words")
    add("--top-k", metavar="N", type=int, default=10)
    add("--json", action="store_true", help="print a line of JSON for each photo")

    add = command("inspect", "Draw what a ViT does with images, on one HTML page.")
    add("model", metavar="MODEL", help=_MODEL)
    add("images", metavar="IMAGE", nargs="+")
    add("--output", metavar="DIR", required=True)

    add = command(
        "export",
        "Write a model as ONNX, LiteRT, a SavedModel or a folder for the hub, and check it.",
    )
    add("model", metavar="MODEL", help=_MODEL)
    add("file", metavar="FILE", help="NAME.onnx, NAME.tflite, or NAME for a SavedModel folder")
    add("--format", choices=FORMATS, help="transformers or timm writes a folder for the hub")
    add("--calibration", metavar="DATA", help="real images, to calibrate int8 and to check on")
    add("--int8", action="store_true", help="compute dense layers in 8-bit integers")
    add("--merge-tokens", metavar="R", type=_merging, help=_MERGING)

    add = command("vtab", "Fine-tune and test on the 19 tasks of VTAB-1k, or resume that.")
    add("model", metavar="MODEL", help=_MODEL)
    add("--tasks", metavar="TASK", nargs="+", help="only these")
    add("--data-dir", metavar="DIR", help="where TFDS keeps its files")
    _add_run_arguments(add)

    add = command(
        "scaling",
        "Train models on fractions of a data set, and plot accuracy against compute and data.",
    )
    add("data", metavar="DATA", help=_DATA)
    add("--models", metavar="MODEL", nargs="+", required=True, help="presets, or saved models")
    add("--fractions", metavar="F", type=float, nargs="+", default=[1.0], help="of the data")
    add("--recipe", metavar="R", default="pretrain_imagenet")
    _add_data_arguments(add, has_masks=False)
    _add_run_arguments(add)

    command("check", "Print versions and devices, and try a small fit, save and reload on them.")
    command("presets", "List the presets, with their published ImageNet accuracy.")
    add = command("recipes", "List the recipes, or show one.")
    add("name", metavar="NAME", nargs="?", help="show this one in full")
    return root


def _add_data_arguments(add: Any, has_masks: bool = True) -> None:
    add("--skip-corrupt", action="store_true", help="leave out images that are damaged or missing")
    add("--images", metavar="DIR", help="a label file's images (default: in its folder)")
    add("--file-column", metavar="NAME", help="a label file's column of file names")
    add(
        "--label-column",
        metavar="NAME",
        action="append",
        help="its column of labels or masks; repeat it for several 0/1 columns, or several numbers",
    )
    add("--split-column", metavar="NAME", help="its column of splits")
    add("--group-column", metavar="NAME", help="its column of patients or such, to keep together")
    add("--label-separator", metavar="TEXT", help='between the labels of one image, or "" for none')
    add("--decimal", metavar="MARK", help="its decimal mark, . or , where that is unclear")
    summary = "where the labels are, if a folder could be read in several ways"
    add("--data-layout", choices=("folders", "table", "coco", "voc", "yolo"), help=summary)
    if has_masks:
        add("--masks", metavar="DIR", help="the folder of the masks, or a pattern such as *_gt.png")
        summary = "the classes of masks or of YOLO's numbers, in place of a classes.txt"
        add("--class-file", dest="class_names", metavar="FILE", help=summary)


def _add_run_arguments(add: Any) -> None:
    add("--output", metavar="DIR", required=True, help="the folder to write to, or to resume from")
    add("--image-size", metavar="N", type=_size, help="a side, or HEIGHTxWIDTH")
    add("--epochs", metavar="N", type=int)
    add("--batch-size", metavar="N", type=int)
    add("--seed", metavar="N", type=int, default=0)
    add("--layout", choices=LAYOUTS, help="how JAX spreads the model over devices (default: data)")
    add("--precision", choices=PRECISIONS, default="auto")
    add("--cluster", action="store_const", const=True, help="join Slurm's, Open MPI's or a pod's")
    add(
        "--set",
        metavar="FIELD=VALUE",
        type=_setting,
        action="append",
        default=[],
        help="change any field of the recipe, such as learning_rate=3e-4",
    )


def _size(text: str) -> int | tuple[int, ...]:
    try:
        sides = tuple(int(side) for side in text.lower().split("x"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected 224 or 256x192, not {text!r}") from None
    return sides if len(sides) > 1 else sides[0]


def _merging(text: str) -> int | tuple[int, ...] | str:
    with contextlib.suppress(ValueError):
        counts = tuple(int(count) for count in text.split(","))
        return counts if len(counts) > 1 else counts[0]
    return text


def _setting(text: str) -> tuple[str, Any]:
    field, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected FIELD=VALUE, not {text!r}")
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return field.replace("-", "_"), read(value)
    return field.replace("-", "_"), value
