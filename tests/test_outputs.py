"""An output replaces only what the package wrote, and only once it is whole."""

import json
import shutil

import numpy as np
import pytest

from keras_vit import data, evaluation, export, inspection, outputs, training
from keras_vit.cli import main
from tests.files import put
from tests.helpers import ROOT, colour_folder, pixels, tiny, trained

pytestmark = [pytest.mark.any_backend, pytest.mark.usefixtures("blank_pictures")]
REFUSAL = "keras_vit did not write it"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return colour_folder(tmp_path_factory.mktemp("photos"), 4)


def test_a_file_is_ours_until_someone_changes_it_and_survives_a_copy(tmp_path):
    for text in ("first", "second"):
        outputs.write_text(tmp_path / "a/b.txt", text)
    outputs.write_text(shutil.copytree(tmp_path / "a", tmp_path / "copy") / "b.txt", "third")
    (tmp_path / "a/b.txt").write_text("secone")
    with pytest.raises(ValueError, match=REFUSAL):
        outputs.write_text(tmp_path / "a/b.txt", "fourth")
    outputs.remove(tmp_path / "a/b.txt")
    assert [(tmp_path / x / "b.txt").read_text() for x in ("a", "copy")] == ["secone", "third"]


def test_a_failure_leaves_the_earlier_file_and_no_draft(tmp_path):
    outputs.write_text(tmp_path / "a.txt", "earlier")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), outputs.writing(tmp_path / "a.txt") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


def test_a_link_is_written_through_and_an_empty_file_holds_nothing(tmp_path):
    (tmp_path / "target").touch()
    (tmp_path / "link").symlink_to("target")
    outputs.write_text(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "text"


def test_a_folder_with_notes_in_it_is_not_replaced(tmp_path):
    for _ in range(2):
        outputs.write(tmp_path / "pets", lambda draft: put(draft, "saved_model.pb"))
    put(tmp_path, "pets/notes.txt")
    with pytest.raises(ValueError, match="pets exists and is no earlier export"):
        export.save(tiny(), tmp_path / "pets")
    assert (tmp_path / "pets/notes.txt").exists()


def test_what_the_first_release_wrote_is_known_without_a_digest(tmp_path):
    about = json.dumps({"format_version": 1, "format": "saved_model"}, indent=2)
    put(tmp_path, "pets.json", content=about.encode())
    put(tmp_path, "pets/saved_model.pb", "pets/variables/variables.index", "other.onnx")
    assert [outputs.is_ours(tmp_path / x) for x in ("pets", "pets.json")] == [True, True]
    put(tmp_path, "pets/notes.txt")
    assert [outputs.is_ours(tmp_path / x) for x in ("pets", "other.onnx")] == [False, False]
    run = put(shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run"), "curves.png")
    assert [x.name for x in run.iterdir() if not outputs.is_ours(x)] == ["curves.png"]


WRITERS = {
    "curves.png": lambda m, x, to: training.train(m, x, output=to, epochs=1, verbose=0),
    "skipped.json": lambda m, x, to: training.train(
        m, data.Dataset("a", x.class_names, x.train, skipped={"a": "b"}), output=to, verbose=0
    ),
    "pets.json": lambda m, x, to: export.save(m, to / "pets"),
    "pets.onnx": lambda m, x, to: export.save(m, to / "pets.onnx"),
    "index.html": lambda m, x, to: inspection.write_page(m, pixels(1), to),
    "rollout_1.png": lambda m, x, to: inspection.write_page(m, pixels(1), to),
    "evaluation.json": lambda m, x, to: evaluation.evaluate(m, x.train).save(to),
    "scaling.png": lambda m, x, to: evaluation.scaling_study([m], x, to, epochs=1),
    "passage_001.png": lambda m, x, to: training.train(
        m, x, callbacks=[inspection.PassageCallback(pixels(1)[0], to)], verbose=0
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_output_replaces_a_users_file(name, photos, tmp_path):
    dataset = data.load(photos)
    put(tmp_path, name, content=b"mine")
    with pytest.raises(ValueError, match=f"{name} exists.*{REFUSAL}"):
        WRITERS[name](
            trained(tiny(num_layers=1, class_names=dataset.class_names)), dataset, tmp_path
        )
    assert (tmp_path / name).read_bytes() == b"mine"


@pytest.mark.parametrize("options", [{"recipe": "linear_probe"}, {"learning_rate": [0.01, 0.1]}])
def test_a_run_leaves_a_users_folders_alone(options, photos, tmp_path):
    put(tmp_path, "probe/a.txt", "sweep_0.01/model.keras", ".partial/a.txt", ".lock")
    before = contents(tmp_path)
    training.train(tiny(num_layers=1), photos, output=tmp_path, epochs=1, verbose=0, **options)
    assert contents(tmp_path).items() > before.items()


def test_a_sweep_of_the_first_release_resumes_within_its_trial(
    photos, tmp_path, capsys, monkeypatch
):
    def run():
        options = {"learning_rate": [0.01, 0.1], "epochs": 2, "verbose": 2}
        training.train(tmp_path / "start.keras", photos, output=tmp_path / "run", **options)

    def stop(folder, name, value):
        if name == "history.json":
            raise KeyboardInterrupt
        write_json(folder, name, value)

    tiny(num_layers=1).save(tmp_path / "start.keras")
    write_json = training.RunFolder.write_json
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training.RunFolder, "write_json", stop)
        run()
    (tmp_path / "run/.keras_vit/sweep_0.01").rename(tmp_path / "run/sweep_0.01")
    for own in sorted(tmp_path.rglob(".keras_vit"), reverse=True):
        shutil.rmtree(own)
    run()
    assert "Resuming after batch 0 of epoch 2" in capsys.readouterr().out
    assert not (tmp_path / "run/sweep_0.01").exists()


def test_a_failed_prediction_keeps_the_earlier_file(photos, tmp_path, capsys):
    model, table = trained(tiny(num_layers=1)), str(tmp_path / "a.csv")
    model.save(good := str(tmp_path / "good.keras"))
    model.get_layer("head").bias.assign(np.full(3, np.nan))
    model.save(broken := str(tmp_path / "broken.keras"))
    assert main(["predict", good, str(photos), "--csv", table]) == 0
    before = contents(tmp_path)
    capsys.readouterr()
    assert main(["predict", good, "mistyped", "--csv", table]) == 1
    assert main(["predict", broken, str(photos), "--csv", table, "--json"]) == 1
    out, error = capsys.readouterr()
    assert contents(tmp_path) == before and out == "" and "NaN or infinite" in error
