"""An output replaces only what the package wrote, and only once it is whole."""

import contextlib
import errno
import hashlib
import html
import os
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import ViT, data, evaluation, export, inspection, outputs, training
from keras_vit.cli import main
from keras_vit.training import report_page
from tests.files import put
from tests.helpers import TINY, colour_folder, pixels, tiny, trained

pytestmark = [pytest.mark.any_backend, pytest.mark.usefixtures("blank_pictures")]
REFUSAL = "keras_vit did not write it"
PAGE = report_page.page  # Before `blank_pictures` replaces it.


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


def test_an_edit_in_the_middle_of_a_large_file_is_seen(tmp_path):
    rows = b"0.jpg,cat,0.99\n" * 700_000
    outputs.write(table := tmp_path / "large.csv", lambda draft: draft.write_bytes(rows))
    middle = 15 * 350_000
    table.write_bytes(edited := rows[:middle] + rows[middle:].replace(b"cat", b"dog", 1))
    with pytest.raises(ValueError, match=REFUSAL):
        outputs.write_text(table, "new")
    assert table.read_bytes() == edited


def test_a_copy_of_a_result_is_the_users_whatever_it_holds(photos, tmp_path):
    model = trained(tiny(num_layers=1, class_names=["blue", "green", "red"]))
    report = evaluation.evaluate(model, data.load(photos).train)
    report.save(tmp_path / "a")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    before = contents(copy)
    with pytest.raises(ValueError, match=REFUSAL):
        report.save(copy)
    assert contents(copy) == before and not any(map(outputs.is_ours, before))


def recorded_as_by_0_2(file):
    """That release kept half a digest, of the first and the last 4 MiB."""
    content, end = file.read_bytes(), 2**22
    read = content[:end] + content[max(len(content) - end, end) :]
    digest = hashlib.sha256(b"\0%d " % len(content) + read).hexdigest()[:32]
    (file.parent / f".keras_vit/written/{file.name}.sha").write_text(digest)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_stopped_run_resumes_and_keeps_what_no_digest_vouches_for(release, photos, tmp_path):
    def run(**options):
        return training.train(tmp_path / "a.keras", photos, output=folder, epochs=2, **options)

    def stop(epoch, _):
        if epoch:
            raise KeyboardInterrupt

    folder = tmp_path / "run"
    tiny(num_layers=1).save(tmp_path / "a.keras")
    with pytest.raises(KeyboardInterrupt):
        run(callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=stop)])
    (folder / "model.keras").write_bytes(large := bytes(9 * 2**20))
    if release == "0.1.0":
        shutil.rmtree(folder / ".keras_vit")
    else:
        for file in folder.glob("[!.]*"):
            recorded_as_by_0_2(file)
    with pytest.warns(UserWarning, match="rewrites 'model.keras'"):
        assert len(run().history["loss"]) == 2
    assert (folder / ".keras_vit/before_resuming/model.keras").read_bytes() == large
    assert not (folder / "checkpoint.npz").exists()


@contextlib.contextmanager
def room_for(size):
    """Makes the system refuse to grow any file past this many bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_table(path):
    with outputs.table(path, ["image"]) as add:
        for number in range(9000):
            add([number])


FORMATS = {
    "a.keras": lambda path: outputs.write(path, tiny().save),
    "a.npz": lambda path: outputs.write(path, lambda draft: np.savez(draft, a=np.ones(9000))),
    "a.png": lambda path: outputs.write(path, Image.fromarray(pixels(1, (99, 99))[0]).save),
    "a.json": lambda path: outputs.write_json(path, list(range(9000))),
    "a.csv": write_table,
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_full_disk_gets_one_message_and_loses_nothing(name, tmp_path):
    outputs.write_text(tmp_path / name, "earlier")
    before = contents(tmp_path)
    with pytest.raises(OSError, match=f"^Could not write .*{name}: .*intact"), room_for(12_000):
        FORMATS[name](tmp_path / name)
    assert contents(tmp_path) == before and outputs.is_ours(tmp_path / name)


def test_a_folder_comes_back_if_its_successor_cannot_take_its_place(tmp_path, monkeypatch):
    def replace(draft, path):
        if draft.is_dir():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.replace(draft, path)

    outputs.write(tmp_path / "pets", lambda draft: put(draft, "a.pb", content=b"earlier"))
    monkeypatch.setattr(type(tmp_path), "replace", replace)
    with pytest.raises(OSError, match="Could not write"):
        outputs.write(tmp_path / "pets", lambda draft: put(draft, "a.pb", content=b"later"))
    assert (tmp_path / "pets/a.pb").read_bytes() == b"earlier"


@pytest.mark.parametrize("kind", ["name", "path", "object"])
def test_the_report_names_what_was_trained(kind, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "page", PAGE)
    tiny(num_layers=1).save(path := tmp_path / "start.keras")
    start, options, expected = {
        "name": ("vit_ti16", {"architecture": TINY, "image_size": 16, "load_weights": False}, None),
        "path": (path, {}, None),
        "object": (tiny(num_layers=1, source="hf://me/mine"), {}, "hf://me/mine"),
    }[kind]
    dataset = data.load(photos, validation_fraction=0)
    training.train(start, dataset, output=tmp_path / "run", epochs=1, verbose=0, **options)
    page = html.unescape((tmp_path / "run/report.html").read_text())
    assert f'preset = "{expected or start}"' in page and "vit_b16" not in page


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


def test_a_run_named_after_its_preset_resumes_and_is_never_taken_for_it(
    photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = {"architecture": TINY, "image_size": 16, "load_weights": False, "epochs": 1}
    first = training.train("vit_ti16", photos, output="vit_ti16", **options)
    again = training.train(None, photos, output="vit_ti16", preset="vit_ti16", **options)
    assert again.metrics == first.metrics
    for opening in (ViT.from_preset, training.open_model):
        with pytest.raises(ValueError, match=r"both a preset and a folder.*\./vit_ti16"):
            opening("vit_ti16")
    assert ViT.from_preset("./vit_ti16").class_names == ["blue", "green", "red"]
