"""The time and memory of each job at a usual size, and at ten times that.

python benchmarks/growth.py FOLDER [--quick]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import describe_machine
from PIL import Image

SIZES = {
    "images": (500, 5_000, 50_000),
    "classes": (10, 1_000, 10_000),
    "labelled": 20_000,
    "widths": (1, 6_000, 60_000),
}
QUICK = {"images": (30,), "classes": (10,), "labelled": 30, "widths": (600,)}
COMMAND = ("-m", "keras_vit")
# So small a model leaves in view what the commands themselves spend on each image.
SAVE = """
import sys, numpy, keras_vit
model = keras_vit.ViT(
    image_size=32, patch_size=8, hidden_dim=32, num_layers=1, num_heads=2, num_classes=10
)
model.get_layer("head").kernel.assign(numpy.eye(32, 10))
model.save(sys.argv[1])
model.reconfigure(image_size=224, crop_fraction=0.875).save(sys.argv[2])
"""
FIRST_BATCH = """
import sys, keras_vit
photos = keras_vit.data.load(sys.argv[1], images=sys.argv[2], label_separator=" ")
model = keras_vit.ViT.from_preset(sys.argv[3], class_names=photos.class_names, multi_label=True)
next(iter(keras_vit.data.prepare(photos.train, model, training=True)))
"""
REPORT = """
import sys, numpy, keras_vit
classes, count, random = int(sys.argv[2]), int(sys.argv[4]), numpy.random.default_rng(0)
model = keras_vit.ViT.from_preset(sys.argv[1], num_classes=classes)
head = model.get_layer("head").kernel
head.assign(random.normal(size=head.shape))
images = random.integers(0, 256, (count, 32, 32, 3), "uint8")
keras_vit.evaluation.evaluate(model, (images, numpy.arange(count) % classes)).save(sys.argv[3])
"""


def show(job: str, size: int, *arguments: object, is_refused: bool = False) -> None:
    """Runs Python with these arguments, and prints its processor seconds and its peak memory."""
    command = [sys.executable, *map(str, arguments)]
    errors = subprocess.DEVNULL if is_refused else None
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
    _, status, usage = os.wait4(process.pid, 0)
    if bool(status) != is_refused:
        sys.exit(f"{command} ended with status {status}.")
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    print(f"{job:24}{size:12,}{seconds:8.1f} s{megabytes:8.0f} MB", flush=True)


def more_images(paths: list[Path], model: Path, counts: tuple[int, ...]) -> None:
    """Predicts, and trains for an epoch."""
    for count in counts:
        photos = model.with_name(f"photos_{count}")
        for path in paths[:: len(paths) // count]:
            (photos / path.parent.name).mkdir(parents=True, exist_ok=True)
            (photos / path.parent.name / path.name).symlink_to(path)
        run = ("--preset", model, "--epochs", 1, "--batch-size", 128, "--output", f"{photos}_run")
        show("predict: images", count, *COMMAND, "predict", model, photos, "--json")
        show("train: images", count, *COMMAND, "train", photos, *run)


def more_classes(paths: list[Path], model: Path, sizes: tuple[int, ...], count: int) -> None:
    """Gives `count` images more and more tags, and then classes. The first size is the baseline."""
    table, root = model.with_name("tags.csv"), paths[0].parents[1]
    for tags in sizes:
        rows = [
            f"{path.relative_to(root)},t{at % tags} t{at * 7 % tags} t{at // 3 % tags}"
            for at, path in enumerate(paths[:count])
        ]
        table.write_text("\n".join(["file,tags", *rows]))
        show("first batch: tags", tags, "-c", FIRST_BATCH, table, root, model)
    for classes in sizes:
        arguments = (model, classes, model.with_name("report"), count)
        show("report: classes", classes, "-c", REPORT, *arguments)


def longer_strips(cropping_model: Path, widths: tuple[int, ...]) -> None:
    """Classifies an image that is one pixel high."""
    for width in widths:
        Image.new("RGB", (width, 1)).save(strip := cropping_model.with_name("strip.png"))
        show("predict: strip's width", width, *COMMAND, "predict", cropping_model, strip)


def refusals(model: Path) -> None:
    """Asks for what is past a limit."""
    run = ("train", "sample", "--preset", model, "--output", model.with_name("refused"))
    for flag, usual in (("--image-size", 800_000), ("--batch-size", 10_000_000)):
        for size in (usual, 10 * usual):
            show(f"refused: {flag}", size, *COMMAND, *run, flag, size, is_refused=True)
    nested = deepest = model.with_name("nested")
    for _ in range(1_100):
        deepest.mkdir()
        deepest /= "a"
    show("refused: nested folders", 1_100, *COMMAND, "data", nested, is_refused=True)
    for folder in deepest.parents[:1_100]:  # `shutil.rmtree` would run out of stack.
        folder.rmdir()


def main() -> None:
    """Prints a row for each job and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="CIFAR-10's train folder: 50,000 in classes")
    parser.add_argument("--quick", action="store_true", help="each job at one small size")
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.resolve().glob("*/*.jpg"))
    sizes = QUICK if arguments.quick else SIZES
    describe_machine("keras")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KERAS_VIT_CACHE"] = f"{scratch}/cache"
        model, cropping_model = Path(scratch, "a.keras"), Path(scratch, "b.keras")
        show("save: models", 2, "-c", SAVE, model, cropping_model)
        more_images(paths, model, sizes["images"])
        more_classes(paths, model, sizes["classes"], sizes["labelled"])
        longer_strips(cropping_model, sizes["widths"])
        refusals(model)


if __name__ == "__main__":
    main()
