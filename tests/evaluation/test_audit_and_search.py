"""Wrong labels, copies, and photos that are alike."""

import json
import shutil
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse
from sklearn.linear_model import Ridge

import keras_vit
from keras_vit import data, evaluation, training
from keras_vit.data import duplicates
from keras_vit.evaluation import label_errors, out_of_fold
from keras_vit.models import embedding_cache
from tests.evaluation.test_uneven_classes import Page
from tests.helpers import COLOURS, close, photo, tiny, trained
from tests.models.test_zero_shot import with_words
from tests.scenes import save, shade_table
from tests.test_cli import call

pytestmark = pytest.mark.any_backend


def tinted(colour, seed):
    return (0.75 * np.array(colour) + 0.25 * np.array(photo(48, 64, seed))).astype("uint8")


@pytest.fixture
def photos(tmp_path):
    for start, (name, colour) in enumerate(COLOURS.items()):
        for n in range(12):
            split = "train" if n < 10 else "test"
            save(tmp_path / f"photos/{split}/{name}/{n}.png", tinted(colour, 12 * start + n))
    trained(tiny(num_layers=1, image_size=32)).save(tmp_path / "a.keras")
    return tmp_path / "photos"


@pytest.fixture
def embedded(monkeypatch):
    counts, real = [], embedding_cache.forward
    monkeypatch.setattr(
        embedding_cache,
        "forward",
        lambda m, x, *a, **k: counts.append(len(x)) or real(m, x, *a, **k),
    )
    return counts


def test_audit_finds_what_was_planted(photos, tmp_path, capsys, embedded):
    (photos / "train/red/3.png").rename(swapped := photos / "train/blue/=<b>.png")
    shutil.copy(photos / "train/green/1.png", photos / "train/blue/exact.png")
    save(
        photos / "test/red/near.jpg",
        Image.open(photos / "train/red/5.png").resize((40, 30)),
        quality=85,
    )
    before = {path: path.read_bytes() for path in photos.rglob("*.*")}
    command = ["audit", photos, "--preset", tmp_path / "a.keras", "--output", tmp_path / "out"]
    found = json.loads(call(capsys, *command, "--json")[1])
    first = {(x["image"], x["label"], x["suggested"]) for x in found["suspects"][:2]}
    assert first == {
        (str(swapped), "blue", "red"),
        (f"{photos}/train/blue/exact.png", "blue", "green"),
    }
    assert [[x.removeprefix(f"{photos}/") for x in group] for group in found["duplicates"]] == [
        ["train/blue/exact.png", "train/green/1.png"],
        ["train/red/5.png", "test/red/near.jpg"],
    ]
    table = pd.read_csv(tmp_path / "out/duplicates.csv").groupby("group").first()
    flags = table[["exact", "crosses_splits", "labels_differ"]].to_numpy().tolist()
    assert flags == [[True, False, True], [False, True, False]]
    page = Page(tmp_path / "out/audit.html")
    assert "blue/=<b>.png" in page.text and "b" not in page.tags
    assert "2 look much more like another label" in call(capsys, *command)[1]
    assert sum(embedded) == 38 and before == {
        path: path.read_bytes() for path in photos.rglob("*.*")
    }


def test_audit_of_numbers_and_of_arrays(tmp_path):
    table, _ = shade_table(tmp_path, 40)
    frame = pd.read_csv(table)
    frame.loc[7, "price"] *= 1000
    dataset = data.load(frame, images=tmp_path, task="regression", label_column="price")
    found = evaluation.audit(dataset, trained(tiny(num_layers=1)))
    assert found.suspects[0]["image"].endswith("07.png") and found.suspects[1]["score"] < 0
    assert 2.7e5 < float(found.suspects[0]["suggested"]) < 3.3e5 and not found.duplicates

    clothes = data.load("sample").test.subset(range(200))
    clothes.images.pixels[9] = clothes.images.pixels[5]
    dataset = data.Dataset("clothes", clothes.class_names, clothes)
    found = evaluation.audit(dataset, trained(tiny(num_layers=1, image_size=28)), tmp_path / "out")
    assert found.duplicates == [["train/5", "train/9"]]


def test_out_of_fold_predictions_are_scikit_learns_and_keep_a_unit_together():
    rng = np.random.default_rng(0)
    vectors, targets, units = rng.normal(size=(60, 8)), rng.normal(size=(60, 2)), np.arange(60) // 3
    weights = rng.random(60)
    features = vectors - vectors.mean(axis=0)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    folds = list(out_of_fold.predictions(vectors, targets, units, weights))
    assert sorted(np.concatenate([rows for rows, _ in folds])) == list(range(60))
    for rows, said in folds:
        others = np.setdiff1d(range(60), rows)
        assert not set(units[rows]) & set(units[others])
        close(
            said,
            Ridge(3)
            .fit(features[others], targets[others], weights[others])
            .predict(features[rows]),
            1e-3,
        )


def test_memory_does_not_grow_with_the_pairs():
    rng = np.random.default_rng(0)
    sketches = rng.integers(0, 256, (20_000, 16, 16, 3), "uint8")
    sketches[:5000], sketches[-1] = 0, sketches[7000] // 2 * 2
    labels = sparse.csr_array(np.eye(3)[rng.integers(0, 3, 20_000)])
    vectors = rng.random((20_000, 64), "float32")
    tracemalloc.start()
    groups = duplicates.duplicate_sets(data.ImageArray(sketches).hashes())
    label_errors._OneClass(list("abc"), labels).suspects(vectors, np.arange(20_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert groups == [list(range(5000)), [7000, 19_999]] and peak < 250e6


def test_search_embeds_only_what_is_new_and_names_a_damaged_photo(
    photos, tmp_path, capsys, embedded
):
    model, example = keras_vit.ViT.from_preset(tmp_path / "a.keras"), tinted(COLOURS["green"], 99)
    hits = keras_vit.search(photos, like=example, preset=model, top_k=12)
    paths = sorted(map(str, photos.rglob("*.png")))
    vectors = model.embed([example, *paths])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = dict(zip(paths, vectors[1:] @ vectors[0], strict=True))
    close([score for _, score in hits], sorted(expected.values())[::-1][:12])
    assert all("/green/" in path for path, _ in hits)

    embedded.clear()
    save(photos / "train/red/0.png", example)
    (photos / "broken.jpg").write_bytes(b"\xff\xd8\xff\xe0 cut short")
    with pytest.warns(UserWarning, match="broken.jpg"):
        [(path, score)] = keras_vit.search(photos, like=example, preset=model, top_k=1)
    assert (path, round(score, 4), embedded) == (f"{photos}/train/red/0.png", 1, [1])

    trained(tiny(num_layers=1, image_size=32), seed=1).save(tmp_path / "a.keras")
    flags = ["--like", path, "--preset", tmp_path / "a.keras", "--json", "--top-k", 2]
    status, out, err = call(capsys, "search", photos, *flags)
    assert (status, sum(embedded)) == (0, 37) and "broken.jpg" in err
    assert [json.loads(line)["image"] == path for line in out.splitlines()] == [True, False]


def test_search_by_words_ranks_as_zero_shot_does_even_with_a_damaged_cache(photos, tmp_path, cache):
    with_words("siglip", tmp_path / "words")
    hits = keras_vit.search(photos, text="red", preset=tmp_path / "words", top_k=36)
    model = keras_vit.zero_shot(tmp_path / "words", ["red", "blue"], "{}", multi_label=True)
    chances = [dict(answer)["red"] for answer in model.classify([path for path, _ in hits])]
    assert np.diff(chances).max() < 1e-6 < np.ptp(chances)
    [file] = cache.rglob("*.sqlite")
    file.write_bytes(b"no database" * 100)
    with pytest.warns(UserWarning, match="Delete that file"):
        assert keras_vit.search(photos, text="red", preset=tmp_path / "words")[0][0] == hits[0][0]


def test_embed_and_classify_take_a_folder_or_a_split(photos, monkeypatch, capsys):
    model, dataset = trained(tiny()), data.load(photos)
    close(model.embed(photos / "test"), model.embed(sorted((photos / "test").rglob("*.png"))))
    assert model.classify(dataset.test) == model.classify(dataset.test.paths)
    clothes = data.load("sample").validation
    close(model.embed(clothes), model.embed(clothes.images.pixels))
    assert not capsys.readouterr().err
    monkeypatch.setattr("keras_vit.inference.progress._PATIENCE", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    model.embed(photos)
    assert "36/36" in capsys.readouterr().err


@pytest.mark.parametrize("groups", [False, True])
def test_exact_copies_stay_on_one_side(tmp_path, groups):
    rows = [(f"{n}.png", "ab"[n % 20 < 10], n // 2) for n in range(60)]
    for n in range(60):
        save(tmp_path / f"{n}.png", photo(8, 8, n % 20 if n < 40 else n))
    frame = pd.DataFrame(rows, columns=["file", "label", "patient"])
    for seed in range(4):
        options = {
            "seed": seed,
            "validation_fraction": 0.3,
            "group_column": "patient" if groups else None,
        }
        dataset = data.load(frame, images=tmp_path, **options)
        assert 14 <= len(dataset.validation) <= 22
        for fold in (dataset, *dataset.folds(3, seed)):
            sides = (set(split.images.digests()) for split in (fold.train, fold.validation))
            assert not set.intersection(*sides)


def test_a_run_of_the_first_release_keeps_the_split_that_it_drew(tmp_path, blank_pictures, capsys):
    for n in range(20):
        save(tmp_path / f"photos/{'ab'[n % 2]}/{n}.png", photo(8, 8, n % 10))
    today = data.load(tmp_path / "photos")
    train, validation = data.hold_out(today.full_train, 0.1, 0)
    assert validation.paths != today.validation.paths
    tiny(num_layers=1).save(start := tmp_path / "a.keras")
    options = {"output": tmp_path / "run", "epochs": 1, "verbose": 2}
    with warnings.catch_warnings(action="ignore"):
        training.train(start, data.Dataset("photos", ["a", "b"], train, validation), **options)
        settings = json.loads((tmp_path / "run/settings.json").read_text())
        del settings["pictures"], settings["plan"], settings["recipe"]["monitor"]
        (tmp_path / "run/settings.json").write_text(json.dumps(settings))
        shutil.rmtree(tmp_path / "run/.keras_vit")
        training.train(start, today, **options)
    assert "is already complete" in capsys.readouterr().out
