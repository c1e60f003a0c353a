"""Views, ensembles, and the table that answers a table."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import special

from keras_vit import Ensemble, ViT, data, evaluation
from keras_vit.cli.submission import Submission
from keras_vit.config import ModelConfig
from tests.files import put
from tests.helpers import close, colour_folder, numpy, photo, pixels, tiny, trained
from tests.scenes import save, scenes
from tests.test_cli import call

pytestmark = pytest.mark.any_backend
IDS = ["007", "-x_1", "3", "007"]


def chances(answers):
    return np.array([[chance for _, chance in sorted(answer)] for answer in answers])


@pytest.mark.parametrize("several", [False, True])
def test_views_average_the_probabilities_of_mirrors_and_crops(several):
    model, [image] = trained(tiny(multi_label=several)), pixels(1)
    crops = [image[1:15, 1:15], image[:14, :14]]
    views = [image, *(np.array(Image.fromarray(x).resize((16, 16), Image.BILINEAR)) for x in crops)]
    views = [view for plain in views for view in (plain, plain[:, ::-1])][:5]
    expected = chances(model.classify(views)).mean(axis=0)
    close(chances(model.classify(image, views=5))[0], expected, 1e-3)
    close(evaluation.evaluate(model, (image[None], [0]), views=5).probabilities[0], expected, 1e-3)


def test_a_mask_is_mirrored_back_and_a_number_has_one_view():
    model, (images, masks) = trained(tiny(task="segmentation")), scenes(2, (16, 16))
    plain, mirrored = (
        special.softmax(numpy(model(x.copy())), -1) for x in (images, images[:, :, ::-1])
    )
    expected = (plain + mirrored[:, :, ::-1]).argmax(axis=-1)
    assert np.array_equal(model.segment(images, views=2), expected)
    close(
        evaluation.evaluate(model, (images, masks), views=2).pixel_accuracy,
        (expected == masks).mean(),
    )
    with pytest.raises(ValueError, match="at most 2 for this model"):
        model.segment(images, views=3)
    with pytest.raises(ValueError, match="at most 1 for this model"):
        evaluation.evaluate(trained(tiny(task="regression")), (images, np.eye(2, 3)), views=2)


def test_a_run_of_folds_answers_as_an_ensemble(tmp_path, capsys, blank_pictures):
    photos, run = colour_folder(tmp_path / "photos", 4), tmp_path / "run"
    trained(tiny(num_layers=1)).save(tmp_path / "start.keras")
    flags = ["--preset", tmp_path / "start.keras", "--epochs", 1, "--monitor", "log_loss"]
    assert (
        "Validation log loss: "
        in call(capsys, "train", photos, *flags, "--folds", 2, "--output", run)[1]
    )
    each = [chances(ViT.from_preset(run / f"fold_{n}").classify(photos)) for n in (1, 2)]
    lines = call(capsys, "predict", run, photos, "--json")[1].splitlines()
    said = [[tuple(x.values()) for x in json.loads(line)["predictions"]] for line in lines]
    close(chances(said), np.mean(each, axis=0))
    new = pixels(3), np.arange(3)
    ensemble = Ensemble.from_folds(run)
    each = [evaluation.evaluate(model, new).probabilities for model in ensemble.models]
    close(evaluation.evaluate(ensemble, new).probabilities, np.mean(each, axis=0))
    with pytest.raises(ValueError, match="Ensemble.from_folds"):
        ViT.from_preset(run)
    with pytest.raises(ValueError, match="must not differ in `image_size`"):
        Ensemble([tiny(), tiny(image_size=8)])
    with pytest.raises(ValueError, match="how they crop"):
        Ensemble([tiny(), tiny(crop_fraction=1.0)])
    assert Ensemble([tiny(crop_fraction=0.9), tiny(crop_fraction=16 / 17)]).image_size == (16, 16)
    unlabelled = ["--recipe", "cifar_mae", "--folds", 2, "--output", tmp_path / "none"]
    assert "learns without" in call(capsys, "train", photos, *unlabelled)[2]


@pytest.fixture
def hand_in(tmp_path, capsys):
    for seed, name in enumerate(IDS[:3]):
        save(tmp_path / f"test/{name}.jpg", photo(20, 20, seed))
    save(tmp_path / "train/3.jpg", photo(20, 20, 9))
    (tmp_path / "test.csv").write_text("\n".join(["age;Image ID", *(f"40;{x}" for x in IDS)]))

    def run(model, sample=None, *flags):
        model.save(tmp_path / "a.keras")
        if sample:
            header, cells = sample
            rows = [header, *(f"{x},{cells}" for x in sorted(IDS))]
            (tmp_path / "sample_submission.csv").write_text("\n".join(rows))
        files = tmp_path / "a.keras", tmp_path / "test.csv"
        status, _, err = call(capsys, "predict", *files, "--csv", tmp_path / "out.csv", *flags)
        if status:
            return err
        header, *rows = (
            line.split(",") for line in (tmp_path / "out.csv").read_text().splitlines()
        )
        assert [row[0] for row in rows] == IDS
        return header, np.array(rows)[:, 1:]

    run.paths = [tmp_path / f"test/{name}.jpg" for name in IDS]
    return run


def test_labels_or_a_column_for_each_class(hand_in):
    model = trained(tiny(class_names=["-1", "Sea lion", "2"]))
    answers = model.classify(hand_in.paths)
    labels = [[answer[0][0]] for answer in answers]
    header, cells = hand_in(model)
    assert (header, cells.tolist()) == (["Image ID", "label"], labels)
    assert hand_in(model, None, "--probabilities")[0] == ["Image ID", "-1", "Sea lion", "2"]
    header, cells = hand_in(model, ("id,Category", "2"))
    assert (header, cells.tolist()) == (["id", "Category"], labels)
    header, cells = hand_in(model, ("id,sea_lion,Class_2", "0.5,0.5"))
    close(cells.astype(float), [[dict(x)["Sea lion"], dict(x)["2"]] for x in answers])
    assert "asks for the columns 'cat', 'dog'" in hand_in(model, ("id,cat,dog", "0,0"))
    assert "asks for one probability" in hand_in(model, ("id,target", "0.5"))


def test_one_probability_several_labels_and_numbers(hand_in, tmp_path):
    model = trained(tiny(class_names=["1", "0"]))
    expected = [[dict(answer)["1"]] for answer in model.classify(hand_in.paths)]
    close(hand_in(model, ("id,target", "0.5"))[1].astype(float), expected)
    close(hand_in(model, ("id,target", "0"), "--probabilities")[1].astype(float), expected)

    model = tiny(class_names=["a", "b", "c"], multi_label=True)
    model.get_layer("head").set_weights([np.full((16, 3), 1e-6), np.array([3, -3, 3])])
    assert hand_in(model, ("id,tags", "b"))[1][0, 0] == "a c"
    model = trained(tiny(task="regression", class_names=["x", "y"]))
    close(
        hand_in(model, ("id,Y,X", "0,0"))[1].astype(float), model.estimate(hand_in.paths)[:, ::-1]
    )

    before = (tmp_path / "out.csv").read_bytes()
    (tmp_path / "test/3.jpg").write_bytes(b"")
    assert "test/3.jpg" in hand_in(model) and (tmp_path / "out.csv").read_bytes() == before
    (tmp_path / "test/007.jpg").unlink()
    assert "row 2: '007' fits none" in hand_in(model)
    (tmp_path / "test/3.jpg").unlink()
    assert f"row 4: '3' fits only {tmp_path}/train/3.jpg" in hand_in(model)


def test_the_samples_own_layout_and_examples_decide(tmp_path, capsys):
    for name in "12":
        save(tmp_path / f"{name}.jpg", photo(9, 9))
    model = tiny(class_names=["cancer", "normal"])
    model.get_layer("head").set_weights([np.full((16, 2), 1e-6), np.array([3, -3])])
    model.save(tmp_path / "a.keras")
    (tmp_path / "test.csv").write_text("file,id\n2.jpg,-b+c\n1.jpg,-Zg==")
    for sample, expected in (
        (None, "id,label -b+c,cancer -Zg==,cancer"),
        (",cancer,name\n0,normal,1\n1,normal,2", "cancer,name cancer,2 cancer,1"),
    ):
        if sample:
            (tmp_path / "sample_submission.csv").write_text(sample)
        call(
            capsys,
            "predict",
            tmp_path / "a.keras",
            tmp_path / "test.csv",
            "--csv",
            tmp_path / "b.csv",
        )
        assert (tmp_path / "b.csv").read_text().split() == expected.split()
    (tmp_path / "test.csv").write_text("file,id\n1.jpg,=f(1)")
    (tmp_path / "sample_submission.csv").unlink()
    files = tmp_path / "a.keras", tmp_path / "test.csv", "--csv", tmp_path / "c.csv"
    assert "as a formula" in call(capsys, "predict", *files)[2] and not files[-1].exists()


def submission(folder, cells, logits, **settings):
    """Returns the answer that is written for these logits, where the sample has these cells."""
    put(folder, "1.png", "2.png")
    (folder / "test.csv").write_text("id\n1\n2")
    (folder / "SampleSub.csv").write_text('id,tag\n1,"{}"\n2,"{}"'.format(*cells))
    config = ModelConfig(num_classes=len(logits), **settings)
    requests = data.read_requests(str(folder / "test.csv"), None, None)
    return Submission(requests, config, None, False).row("1", np.array(logits))[1]


TAGS = {"class_names": ["road", "bare ground", "water"], "task": "multi_label"}


@pytest.mark.parametrize(
    ("cells", "logits", "settings", "expected"),
    [
        (("Cat", "Cat"), [1, 0], {"class_names": ["cat", "dog"]}, None),
        (("cat", "bird"), [1, 0], {"class_names": ["cat", "dog"]}, None),
        (("cat", "dog"), [1, 0], {}, None),
        (("1", "3"), [1, 0, 0], {}, None),
        (("tag", "tag"), [1], {"class_names": ["tag"]}, None),
        (("yes", "no"), [1, 0], {"class_names": ["tag", "other"]}, None),
        (("low", "high"), [1], {"task": "regression"}, None),
        (("0 2", "1"), [1, 0, 1], TAGS, None),
        (("road; water", ""), [1, 1, 0], TAGS, "road; bare ground"),
        (("bare ground", "road"), [1, 0, 1], TAGS, "road|water"),
        (("0.0", "2.0"), [0, 1, 0], {}, "1"),
        (("0", "0"), [1], {"class_names": ["ill"]}, "1"),
        (("", ""), [0, 1], {"class_names": ["cat", "dog"]}, "dog"),
    ],
)
def test_a_submission_is_in_the_samples_labels(cells, logits, settings, expected, tmp_path):
    if expected is None:
        with pytest.raises(ValueError, match="SampleSub.csv has labels such as"):
            submission(tmp_path, cells, logits, **settings)
    else:
        assert submission(tmp_path, cells, logits, **settings) == expected


@pytest.mark.parametrize(
    ("folder", "beside"),
    [
        ("train", None),
        ("train-jpg/cat", None),
        ("TrainV2", None),
        ("val2017", None),
        ("images", "test_images.7z"),
        ("images", "Test1/9.png"),
        ("images", "train.csv"),
    ],
)
def test_training_images_never_stand_in_for_a_tables_own(folder, beside, tmp_path):
    root = put(tmp_path / "d", f"{folder}/1.png", f"{folder}/2.png")
    put(root, "test.csv", *filter(None, [beside]), content=b"id\n1\n2")
    with pytest.raises(ValueError, match="of the test images as --images"):
        data.read_requests(str(root / "test.csv"), None, None)
    found = data.read_requests(str(root / "test.csv"), str(root / folder), None)
    assert found.paths == [f"{root}/{folder}/{n}.png" for n in "12"]


def test_images_are_found_in_an_archive_a_plain_folder_or_by_their_whole_path(tmp_path):
    root = put(tmp_path / "d", "train/1.png", "photos/2.png", "test.csv.zip")
    packed = shutil.make_archive(tmp_path / "test", "zip", put(tmp_path / "e", "test/1.png"))
    for cell, images, ending in (
        ("1", packed, "test/1.png"),
        ("2", None, "photos/2.png"),
        ("train/1.png", None, "train/1.png"),
    ):
        (root / "test.csv").write_text(f"id\n{cell}")
        assert data.read_requests(str(root / "test.csv"), images, None).paths[0].endswith(ending)
