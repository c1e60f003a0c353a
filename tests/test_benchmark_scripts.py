"""Runs each script in benchmarks/ at a tiny size, and reads what it prints but for the times."""

import importlib
import inspect
import json
import re
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import transformers

from keras_vit import zero_shot
from tests.checkpoints import peers
from tests.helpers import ROOT, close, photo, pixels, tiny, trained
from tests.models.test_zero_shot import with_words
from tests.scenes import save, scene_folder

pytestmark = pytest.mark.usefixtures("blank_pictures", "cache")

FOLDER = ROOT / "benchmarks"
SHORT = json.dumps({"epochs": 1, "steps": None, "batch_size": 64, "augment": []})
SHARE, NUMBER = r"(0\.\d+|1\.0+)", r"-?\d+\.\d+"

# The arguments of a script, and a pattern for the end of its output. A word in capitals is one of
# the inputs, as in the scripts' own usage lines.
CASES = [
    ("anomalies tiles PARTS --normal 8 --presets TINY", f"auroc {SHARE}, .*alarm_rate {SHARE}"),
    (
        "anomalies classes CIFAR --others PHOTOS --presets TINY --recipe SHORT",
        f"unrelated images {SHARE}., by the top probability {SHARE}",
    ),
    ("auditing CIFAR RUNS --seeds 1 --preset TINY", r"\d+ of 30 labels, \d+ of 10 copies, .*"),
    ("auditing --memory RUNS --count 30", f"Peak memory: {NUMBER} GB"),
    (
        "calibration CIFAR RUNS --presets TINY --jobs cifar --recipe SHORT",
        f"cifar( +{NUMBER}){{4}}",
    ),
    ("cifar CIFAR RUNS plain --recipe SHORT", f"plain .*'test_accuracy': {SHARE}.*"),
    ("compact CIFAR RUNS mimetic --recipe SHORT", f"mimetic: {SHARE}, .* weights, .*"),
    ("curriculum --rounds 1 --batch-size 2", f"locality with curriculum {NUMBER}"),
    ("defaults presets --cifar CIFAR --presets TINY", f"cifar: {NUMBER} a second, {SHARE}"),
    ("defaults first --cifar CIFAR --presets TINY --seeds 0", f"{NUMBER} times embed"),
    (
        "defaults runs --tiles TILES --presets TINY --seeds 0 --recipe SHORT",
        rf"(run|kept) {SHARE} in \d+ s",
    ),
    ("deletion PHOTOS --count 2 --preset PEER", r"class map: \[[\d. ]+\]"),
    ("duplicates leak TILES", r"hashes: .*% of \d+ validation photos leak"),
    ("duplicates joined PHOTOS", r"darker: .*% are found"),
    ("duplicates time PHOTOS --count 100", r"100 images: .*% of the copies are joined"),
    (
        "few_labels CIFAR RUNS teacher student mae after_mae --teacher TEACHER --labels 100 "
        "--recipe SHORT",
        f"after_mae .*'test_accuracy': {SHARE}.*",
    ),
    ("finetuning CIFAR RUNS cheap --preset TINY --recipe SHORT", f"'test_accuracy': {SHARE}.*"),
    pytest.param("loading --backends jax", f"{NUMBER} times the file", marks=pytest.mark.hub),
    ("photos PHOTOS --count 1 --rounds 1 --preset PEER", f"keras-vit --help +{NUMBER} .*"),
    (
        "pipeline PHOTOS --rounds 1 --only crops --images 8",
        f"with nothing kept +{NUMBER} .*",
    ),
    pytest.param(  # Keras's own RandAugment takes most of a minute to trace.
        "pipeline PHOTOS --rounds 1 --only randaugment",
        f"data.RandAugment +{NUMBER} .*",
        marks=pytest.mark.slow,
    ),
    (
        "regression road CAMVID --preset TINY --image-size 16 --recipe SHORT",
        f"recipe: MAE .*, R² {NUMBER}\nthe mean: .*\n.*",
    ),
    ("scaling CIFAR RUNS --sizes small --fractions 0.5 --recipe SHORT", "BiT, small.*"),
    ("scanning 1000", f"1,000( +{NUMBER} s){{3}}"),
    ("speed float32_training --backends torch --rounds 1 --preset PEER", "keras_vit, torch .* GB"),
    ("student TINY TINY", f"mixed_bfloat16: .* {NUMBER} times"),
    pytest.param(  # Each contender starts a process.
        "time_to_accuracy CIFAR RUNS --checkpoint PEER --backends torch --default-on",
        r"same_checkpoint on torch: .*\)",
        marks=pytest.mark.slow,
    ),
    ("tiles SEGMENTER CAMVID --shrink 32", f"16 frames side by side, tiles=None: {SHARE}"),
    ("zero_shot PHOTOS CIFAR --preset WORDS --shots 1 --recipe SHORT", f"1,000 names: {SHARE}"),
]
LONG = ("few_labels", "photos", "scaling", "speed")  # Each trains often, or starts processes.
CASES = [
    pytest.param(*case, marks=pytest.mark.slow) if str(case[0]).startswith(LONG) else case
    for case in CASES
]
SCRIPTS = [getattr(case, "values", case)[0].split()[0] for case in CASES]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    for split, count in (("train", 14), ("test", 60)):
        for index, image in enumerate(pixels(10 * count, (32, 32), seed=count)):
            save(root / f"CIFAR/{split}/class_{index % 10}/{index}.jpg", image)
    for index in range(10):
        save(root / f"PHOTOS/{index % 3}_{index}.jpg", np.array(photo(60, 80, index)))
    rows = (f"PHOTOS/{index % 3}_{index}.jpg,{'ab'[index % 2]},{index // 4}" for index in range(10))
    (root / "TILES.csv").write_text("\n".join(["file,label,tile", *rows]))
    (root / "PARTS.csv").write_text(
        re.sub(",a,|,b,(?!2)", lambda x: ",Free,", (root / "TILES.csv").read_text())
    )
    for split, count in (("train", 12), ("validation", 96)):
        scene_folder(root / "CAMVID" / split, count, names=None)
    (root / "CAMVID/classes.txt").write_text("sky\nroad\ncar")

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, patch_size=32, num_hidden_layers=2, num_labels=10)
    peers.randomized(transformers.ViTForImageClassification(config)).save_pretrained(root / "PEER")
    with_words("siglip", root / "WORDS")
    models = {
        "TINY": tiny(image_size=32, patch_size=16),
        "TEACHER": tiny(image_size=28, patch_size=14, num_layers=1),
        "SEGMENTER": tiny(task="segmentation", num_layers=1),
    }
    for name, model in models.items():
        trained(model).save(root / f"{name}.keras")
    return {path.stem: str(path) for path in root.iterdir()} | {"SHORT": SHORT}


@pytest.fixture
def command_line(inputs, tmp_path, monkeypatch):
    """Returns a function that sets the arguments. A script then runs in this process."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(FOLDER)])
    known = inputs | {"RUNS": str(tmp_path)}

    def arguments(line):
        name, *words = line.split()
        monkeypatch.setattr(sys, "argv", [name, *(known.get(word, word) for word in words)])
        return name

    return arguments


@pytest.mark.any_backend
@pytest.mark.parametrize(("line", "ending"), CASES, ids=SCRIPTS)
def test_a_script_reaches_its_last_figure(line, ending, command_line, monkeypatch, capfd):
    # The tiny model of words knows too few of them to tell 1,000 names apart.
    monkeypatch.setattr(sys.modules[zero_shot.__module__], "_check_distinct", lambda *_: None)
    runpy.run_path(str(FOLDER / f"{command_line(line)}.py"), run_name="__main__")
    printed = capfd.readouterr().out.rstrip()
    assert re.search(f"{ending}$", printed), printed[-500:]


@pytest.mark.any_backend
def test_no_script_is_left_out():
    others = {"common", "contenders", "exports", "growth", "cpu_kernels"}
    assert {path.stem for path in FOLDER.glob("*.py")} == {*SCRIPTS, *others}


def test_kernels(command_line, capsys):
    runpy.run_path(str(FOLDER / f"{command_line('cpu_kernels --quick')}.py"), run_name="__main__")
    assert re.search(f"training: .* {NUMBER} ", capsys.readouterr().out)


@pytest.mark.any_backend
def test_growth(inputs, command_line, monkeypatch, capsys):
    """A process for each job would take a minute, so the jobs run in this one."""
    command_line(f"growth {Path(inputs['CIFAR'], 'train')} --quick")
    growth, jobs = importlib.import_module("growth"), set()
    growth.show("nothing", 1, "-c", "pass")
    assert re.search(rf"nothing +1 +{NUMBER} s +\d+ MB$", capsys.readouterr().out)

    def show(job, size, flag, program, *arguments, is_refused=False):
        jobs.add(job)
        monkeypatch.setattr(sys, "argv", [flag, *map(str, arguments)])
        if flag == "-c":
            return exec(program, {})
        with pytest.raises(SystemExit) as end:
            runpy.run_module(program, run_name="__main__")
        assert bool(end.value.code) == is_refused, job

    monkeypatch.setattr(growth, "show", show)
    growth.main()
    assert len(jobs) == 9


@pytest.mark.any_backend
def test_each_contender_of_each_table_takes_its_options(command_line):
    speed, contenders = map(importlib.import_module, ("speed", "contenders"))
    for gpu in (False, True):
        for [group] in speed.tables(gpu, True, ["torch"], Path()).values():
            for entry in group.values():
                preset = ["vit_b16"] * (entry.library in speed.WITH_WEIGHTS)
                function = getattr(contenders, entry.library)
                assert inspect.signature(function).bind(None, False, gpu, *preset, **entry.options)
    assert np.isfinite(contenders.ours(pixels(2, (32, 32)), True, False, "unused")()).all()


@pytest.mark.skipif(keras.config.backend() != "tensorflow", reason="Export is quickest there")
def test_exports_and_the_contenders_that_open_its_files(inputs, command_line, tmp_path, capsys):
    command_line("exports PHOTOS RUNS float peer_dynamic peer_int8 --preset PEER")
    importlib.import_module("exports").main()
    printed = capsys.readouterr().out
    assert re.search(r"float +1\.000", printed) and re.search(f"peer_int8 +{SHARE}", printed)

    contenders, images = importlib.import_module("contenders"), pixels(2, (224, 224))
    expected = contenders.transformers(images, False, False, inputs["PEER"])()
    for runtime in (None, "openvino", "onnxruntime"):
        options = {"file": str(tmp_path / "float.onnx"), "dtype": "float32", "runtime": runtime}
        close(contenders.exported(images, False, False, **options)(), expected, 1e-3)
