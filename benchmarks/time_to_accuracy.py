"""How soon a default run reaches the final accuracy of transformers' documented fine-tuning.

python benchmarks/time_to_accuracy.py CIFAR_FOLDER RUNS [--backends B...] [--seed N]

The peer is the Trainer of transformers' image classification guide, in bfloat16 if ours is. Each
contender has a process and an empty cache of its own, and the same training, validation and test
images. Its clock starts after its imports, with the checkpoint downloaded, and stops while a model
is tested. A contender that has finished is not run again, so use one machine for a folder.
"""

import argparse
import dataclasses
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import BACKENDS, add_recipe_option, describe_machine, for_transformers
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder with train/CLASS and test/CLASS")
parser.add_argument("runs", type=Path)
parser.add_argument("--backends", nargs="*", choices=BACKENDS, default=BACKENDS)
parser.add_argument("--default-on", nargs="*", choices=BACKENDS, default=["tensorflow"])
parser.add_argument("--checkpoint", default="vit_b16_in21k", help="the one that both start from")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--contender", help=argparse.SUPPRESS)
add_recipe_option(parser)
arguments = parser.parse_args()


def link_images(folder: Path) -> None:
    """Takes 54 training, 6 validation and 50 test images of each class."""
    for name in (path.name for path in (arguments.data / "train").iterdir()):
        labelled = sorted((arguments.data / "train" / name).iterdir())[:60]
        test = sorted((arguments.data / "test" / name).iterdir())[:50]
        parts = {"train": labelled[:-6], "validation": labelled[-6:], "test": test}
        for split, files in parts.items():
            (folder / split / name).mkdir(parents=True)
            for file in files:
                (folder / split / name / file.name).symlink_to(file.absolute())


def random_box(width: int, height: int) -> tuple[float, ...]:
    """The Inception crop: 8 to 100% of the area, at an aspect ratio from 3/4 to 4/3."""
    while True:
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = (area * aspect) ** 0.5, (area / aspect) ** 0.5
        if across <= width and down <= height:
            left, top = random.uniform(0, width - across), random.uniform(0, height - down)
            return left, top, left + across, top + down


def peer(photos: Path, output: Path) -> list[tuple[float, float]]:
    """Returns the seconds that the Trainer takes, with its test accuracy."""
    import torch
    import transformers

    from keras_vit.backend import cpus

    checkpoint = for_transformers(arguments.checkpoint)
    transformers.AutoModel.from_pretrained(checkpoint)  # The download.
    transformers.set_seed(arguments.seed)
    start = time.perf_counter()
    side = transformers.AutoConfig.from_pretrained(checkpoint).image_size
    classes = sorted(folder.name for folder in (photos / "train").iterdir())

    def images(split: str) -> list[Path]:
        return sorted((photos / split).glob("*/*"))

    def collate(files: list[Path]) -> dict:
        batch = []
        for file in files:
            image = Image.open(file).convert("RGB")
            # The guide crops its test images at random too, which would only cost the peer.
            box = random_box(*image.size) if file.parts[-3] == "train" else None
            batch.append(image.resize((side, side), Image.Resampling.BILINEAR, box))
        pixels = torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2) / 127.5 - 1
        labels = torch.tensor([classes.index(file.parent.name) for file in files])
        return {"pixel_values": pixels, "labels": labels}

    model = transformers.AutoModelForImageClassification.from_pretrained(
        checkpoint, num_labels=len(classes), ignore_mismatched_sizes=True
    )
    settings = transformers.TrainingArguments(
        output,
        num_train_epochs=3,
        learning_rate=5e-5,
        warmup_steps=0.1,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=4,
        per_device_eval_batch_size=16,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        remove_unused_columns=False,
        use_cpu=True,
        bf16=cpus.has_bfloat16(),
        seed=arguments.seed,
        report_to="none",
    )
    trainer = transformers.Trainer(
        model,
        settings,
        data_collator=collate,
        train_dataset=images("train"),
        eval_dataset=images("validation"),
        compute_metrics=lambda x: {"accuracy": (x.predictions.argmax(1) == x.label_ids).mean()},
    )
    trainer.train()
    seconds = time.perf_counter() - start
    return [(seconds, trainer.evaluate(images("test"))["eval_accuracy"])]


def ours(
    photos: Path, output: Path, preset: str | None, enough: float
) -> list[tuple[float, float]]:
    """Returns the seconds and the test accuracy of each model that a run saves, until `enough`."""
    import keras

    from keras_vit import ViT, data, evaluation, training

    ViT.from_preset(preset or arguments.recipe.get("preset") or training.get_recipe().preset)
    start, tested = time.perf_counter(), []

    def test(_: object) -> None:
        nonlocal start
        seconds = time.perf_counter() - start
        if (output / "model.keras").exists() and not (tested and tested[-1][1] >= enough):
            model = ViT.from_preset(output / "model.keras", dtype="auto")
            tested.append((seconds, evaluation.evaluate(model, dataset.test, verbose=0).accuracy))
        if tested and tested[-1][1] >= enough:
            raise KeyboardInterrupt
        start = time.perf_counter() - seconds

    dataset = data.load(photos)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: test(epoch))
    try:
        options = {"seed": arguments.seed, "callbacks": [callback], **arguments.recipe}
        training.train(preset, dataclasses.replace(dataset, test=None), output=output, **options)
        test(None)
    except KeyboardInterrupt:
        if not tested or tested[-1][1] < enough:
            raise
    return tested


def result_file(name: str) -> Path:
    return arguments.runs / f"{name}_{arguments.seed}.json"


def measured(name: str, backend: str) -> list[list[float]]:
    if not result_file(name).exists():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_VIT_CACHE": cache}
            command = [sys.executable, __file__, *sys.argv[1:], "--contender", name]
            subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return json.loads(result_file(name).read_text())


def contend(name: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        photos, output = Path(scratch, "photos"), Path(scratch, "run")
        link_images(photos)
        if name == "transformers":
            results = peer(photos, output)
        elif name.startswith("default"):
            results = ours(photos, output, None, enough=2)
        else:
            [(_, target)] = measured("transformers", "torch")
            results = ours(photos, output, arguments.checkpoint, target)
    result_file(name).write_text(json.dumps(results))


def compare() -> None:
    describe_machine("keras", "torch", "transformers")
    arguments.runs.mkdir(parents=True, exist_ok=True)
    [(peer_seconds, target)] = measured("transformers", "torch")
    print(f"transformers ends at {target:.3f} after {peer_seconds:.0f} s")
    contenders = [("same_checkpoint", x) for x in arguments.backends]
    for kind, backend in contenders + [("default", x) for x in arguments.default_on]:
        results = measured(f"{kind}_on_{backend}", backend)
        reached = next((seconds for seconds, accuracy in results if accuracy >= target), None)
        ratio = f"{peer_seconds / reached:.1f} times sooner" if reached else "never reaches it"
        models = ", ".join(f"{accuracy:.3f} after {seconds:.0f} s" for seconds, accuracy in results)
        print(f"{kind} on {backend}: {ratio} ({models})", flush=True)


if arguments.contender:
    contend(arguments.contender)
else:
    compare()
