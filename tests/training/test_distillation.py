"""A teacher and its student."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import special

from keras_vit import Ensemble, ViT, data, evaluation, training
from keras_vit.data import ConcatenatedImages, pipeline
from keras_vit.optimization import Divergence
from keras_vit.training.distillation.inputs import distillation_inputs
from keras_vit.training.distillation.loop import DistillationLoop
from keras_vit.training.distillation.teacher import Teacher
from keras_vit.training.plan import resolve_recipe
from tests.helpers import (
    COLOURS,
    TINY,
    array_split,
    close,
    colour_folder,
    photo,
    pixels,
    tiny,
    trained,
)
from tests.models.test_zero_shot import with_words
from tests.test_cli import call
from tests.training.test_survival import at, copying, interrupt, same

pytestmark = pytest.mark.filterwarnings("ignore:The run ends at")

NAMES = list(COLOURS)
SHORT = {"epochs": 2, "batch_size": 8, "verbose": 0}
FROM_SCRATCH = SHORT | {"preset": None, "architecture": TINY | {"num_layers": 1}}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return colour_folder(tmp_path_factory.mktemp("colours"), 5)


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    """Flat pictures near the three colours, in one folder."""
    folder, rng = tmp_path_factory.mktemp("more"), np.random.default_rng(1)
    for index, colour in enumerate(list(COLOURS.values()) * 4):
        noisy = np.clip(rng.normal(colour, 20, (18, 18, 3)), 0, 255).astype("uint8")
        Image.fromarray(noisy).save(folder / f"{index}.png")
    return folder


def by_colour(size=24, last=()):
    """A plain Keras teacher, whose logits for blue, green and red are those channels' means."""
    dense = keras.layers.Dense(3, use_bias=False)
    layers = [keras.Input((size, size, 3)), keras.layers.GlobalAveragePooling2D(), dense, *last]
    model = keras.Sequential(layers)
    dense.set_weights([np.eye(3)[::-1] / 30])
    return model


def student(**settings):
    return tiny(num_layers=1, **{"class_names": NAMES} | settings)


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_the_loss_is_the_divergence_at_a_temperature(kind):
    taught, own = np.random.default_rng(0).normal(0, 3, (2, 5, 4)).astype("float32")
    if kind == "softmax":
        p, q = (special.softmax(x / 3, axis=1) for x in (taught, own))
        expected = special.rel_entr(p, q)
    else:
        p, q = (special.expit(x / 3) for x in (taught, own))
        expected = special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)
    close(Divergence(kind, 3)(p, own), 9 * expected.sum(axis=1).mean())


@pytest.mark.slow_to_compile
def test_a_run_resumes_exactly(photos, more, tmp_path, blank_pictures):
    options = FROM_SCRATCH | {"teacher": by_colour(), "unlabelled": more, "checkpoint_minutes": 0}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    callbacks = copying(whole, killed, 1, 2)
    expected = training.train(None, photos, output=whole, callbacks=callbacks, **options)
    assert (killed / "checkpoint.npz").exists()
    same(resumed := training.train(None, photos, output=killed, **options), expected)
    assert {"agreement", "val_agreement", "val_accuracy"} < resumed.history.keys()


@pytest.mark.any_backend
class TestOnOneBackend:
    @pytest.fixture
    def shown(self, monkeypatch):
        """The batches that the student trains on."""
        seen, batches = [], DistillationLoop._batches

        def watched(loop):
            seen.extend((found := batches(loop)).as_numpy_iterator())
            return found

        monkeypatch.setattr(DistillationLoop, "_batches", watched)
        return seen

    @pytest.fixture
    def asked(self, monkeypatch):
        """How many images the teacher answers for, in each call."""
        counts, answer = [], Teacher.__call__

        def counted(teacher, images, size):
            counts.append(len(images))
            return answer(teacher, images, size)

        monkeypatch.setattr(Teacher, "__call__", counted)
        return counts

    @pytest.mark.parametrize("by_keras", [False, True])
    def test_both_see_one_crop_and_blend_each_at_its_size(self, by_keras, shown, blank_pictures):
        """This teacher reads an image's top left quarter, so a flip or a crop would show."""
        corner = keras.layers.Cropping2D(((0, 24), (0, 24)))
        teacher = keras.Sequential([keras.Input((48, 48, 3)), corner, by_colour()])
        images = np.stack([photo(64, 80, seed) for seed in range(16)])
        dataset = data.Dataset("smooth", [], array_split(images[:8], None, []))
        recipe = SHORT | ({"augment": [keras.layers.RandomFlip(seed=1)]} if by_keras else {})
        training.train(student(), dataset, teacher=teacher, unlabelled=images[8:], **recipe)
        seen, targets = (np.concatenate([batch[part] for batch in shown]) for part in (0, 1))
        expected = special.softmax(seen[:, :8, :8].mean(axis=(1, 2))[:, ::-1] / 30 / 2, axis=1)
        passes = 3 if by_keras else 2  # With Keras layers, one more pass builds the loss.
        assert len(seen) == 16 * passes and expected.std() > 0.03
        close(targets, expected, 0.004)

    def test_fixed_targets_are_computed_once_and_survive_an_interruption(
        self, photos, more, tmp_path, asked, shown, blank_pictures
    ):
        dataset = data.load(photos, validation_fraction=0)
        options = SHORT | {"teacher": by_colour(), "unlabelled": more, "augment": []}
        with pytest.raises(KeyboardInterrupt):
            interrupted = {"callbacks": at(0, 1, interrupt), **options}
            training.train(student(), dataset, "distill_once", tmp_path, **interrupted)
        training.train(student(), dataset, "distill_once", tmp_path, **options)
        assert sum(asked) == 15 + 12 and shown
        for images, targets, *_ in shown:
            close(targets, special.softmax(images.mean(axis=(1, 2))[:, ::-1] / 60, axis=1), 0.01)
        assert not list(tmp_path.rglob("targets"))

    def test_a_teacher_that_is_interrupted_goes_on_where_it_was(
        self, tmp_path, asked, monkeypatch, blank_pictures
    ):
        dataset = data.Dataset("noise", [], array_split(pixels(70), None, []))
        options = SHORT | {"epochs": 1, "batch_size": 70, "checkpoint_minutes": 0}
        job, answer = (dataset, "distill_once", tmp_path), Teacher.__call__
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Teacher, "__call__", lambda *x: interrupt(0) if asked else answer(*x))
            training.train(student(), *job, teacher=by_colour(), **options)
        training.train(student(), *job, teacher=by_colour(), **options)
        assert asked == [32, 32, 6]

    @pytest.mark.slow
    def test_the_student_learns_and_is_set_beside_its_teacher(self, photos, more, tmp_path):
        dataset = data.load(photos, validation_fraction=0.4)
        teacher = by_colour(last=[keras.layers.Softmax()])
        options = FROM_SCRATCH | {"epochs": 8, "learning_rate": 0.02}
        run = training.train(None, dataset, output=tmp_path, teacher=teacher, **options)
        found = run.metrics
        assert found["student_accuracy"] == found["teacher_accuracy"] == found["agreement"] == 1
        assert evaluation.evaluate(run.model, dataset.validation, verbose=False).accuracy == 1
        assert (found["teacher_weights"], found["compared_on"]) == (9, 6)
        assert found["student_images_per_second"] > 0 < found["teacher_images_per_second"]
        assert "same prediction for 100.0%" in (tmp_path / "report.html").read_text()

        saved = keras.models.load_model(tmp_path / "model.keras")
        assert type(saved) is ViT and saved.count_params() == student().count_params()
        with zipfile.ZipFile(tmp_path / "model.keras") as file:
            assert "Sequential" not in file.read("config.json").decode()

    def test_the_figures_are_those_of_each_model_alone(self, photos, blank_pictures):
        dataset, teacher = data.load(photos, validation_fraction=0.6), trained(student(), 3)
        run = training.train(trained(student()), dataset, teacher=teacher, **SHORT)
        batches = data.prepare(dataset.validation, teacher)
        ours, theirs = (x.predict(batches, verbose=0).argmax(1) for x in (run.model, teacher))
        assert run.metrics["agreement"] == (ours == theirs).mean()
        assert run.metrics["teacher_accuracy"] == (theirs == dataset.validation.labels).mean()

    def test_words_and_a_folder_of_photos_are_enough(self, more, tmp_path, capsys):
        with_words("siglip", teacher := tmp_path / "siglip")
        flags = ["--teacher", teacher, "--epochs", 1, "--batch-size", 4, "--output", tmp_path / "a"]
        status, _, error = call(capsys, "train", more, *flags)
        assert status and "--classes" in error
        status, said, error = call(capsys, "train", more, *flags, "--classes", "red", "dark blue")
        assert not status and "Images a second" in said, error
        model = ViT.from_preset(tmp_path / "a")
        assert model.class_names == ["red", "dark blue"] and model.count_params() < 1e6
        assert (tmp_path / "a/predictions.png").exists()

    def test_a_teacher_without_a_head_reads_the_datas_classes(self, tmp_path):
        with_words("siglip", tmp_path)
        assert Teacher(tmp_path, ["red", "blue"], False).model.class_names == ["red", "blue"]

    def test_classes_are_matched_by_name_for_any_kind_of_teacher(self, tmp_path):
        big = trained(student(class_names=["red", "grey", "blue", "green"]))
        big.save(tmp_path / "big.keras")
        expected = big.predict_on_batch(pixels())[:, [2, 3, 0]]
        for source in (big, tmp_path / "big.keras", Ensemble([big])):
            (teacher := Teacher(source, NAMES, False)).match_student(student())
            close(*(special.softmax(x, axis=1) for x in (teacher(pixels(), 2), expected)))

        with pytest.raises(ValueError, match="10 before 2"):
            Teacher(trained(tiny(num_classes=2)), [], False).match_student(
                tiny(class_names=["2", "10"])
            )
        (
            teacher := Teacher(by_colour(16, [keras.layers.Activation("sigmoid")]), [], True)
        ).match_student(student(multi_label=True))
        close(teacher(pixels(), 2), by_colour(16)(pixels().astype("float32")).detach(), 1e-3)

        single = trained(tiny(num_classes=1))
        (teacher := Teacher(single, [], False)).match_student(tiny(num_classes=2))
        chance = special.expit(single.predict_on_batch(pixels()))[:, 0]
        close(special.softmax(teacher(pixels(), 2), axis=1)[:, 1], chance)

    @pytest.mark.parametrize("name", ["cat", "dog"])
    def test_a_teachers_one_output_is_for_the_class_of_its_name(self, name):
        single, names = trained(tiny(class_names=[name])), ["cat", "dog"]
        (teacher := Teacher(single, names, False)).match_student(tiny(class_names=names))
        chance = special.expit(single.predict_on_batch(pixels()))[:, 0]
        close(special.softmax(teacher(pixels(), 2), axis=1)[:, names.index(name)], chance)
        with pytest.raises(ValueError, match=f"one output is for '{name}'"):
            teacher.match_student(tiny(class_names=["a", "b"]))

    def test_several_labels_for_an_image(self, shown, blank_pictures):
        teacher, images = trained(student(multi_label=True)), pixels(8)
        labels = np.random.default_rng(0).integers(0, 2, (8, 3)).astype("float32")
        dataset = data.Dataset("noise", NAMES, *[array_split(images, labels, NAMES)] * 2)
        run = training.train(None, dataset, teacher=teacher, augment=[], **FROM_SCRATCH)
        seen, targets = shown[0][:2]
        close(targets, special.expit(teacher.predict_on_batch(seen) / 2))
        right = ((teacher.predict_on_batch(images) > 0) == labels).all(axis=1).mean()
        assert run.model.config.multi_label and run.metrics["teacher_accuracy"] == right

    def test_a_pool_gives_each_image_of_any_two_sources_once_with_its_own_row(self, tmp_path):
        for value in range(3):
            Image.new("RGB", (9, 7), (value,) * 3).save(tmp_path / f"{value}.png")
        flat = np.arange(3, 8, dtype="uint8")[:, None, None, None] * np.ones((6, 6, 1), "uint8")
        files = data.load(tmp_path, validation_fraction=0).train
        encoded = [tf.io.encode_png(image).numpy() for image in flat]
        sources = [flat, *map(tf.data.Dataset.from_tensor_slices, (flat, encoded))]
        for second in map(pipeline.as_split, sources):
            both = data.Split(ConcatenatedImages(files.images, second.images))
            pool = both.relabelled(np.arange(8.0)[:, None].repeat(3, 1))
            [(images, rows)] = data.prepare(pool, student(), 8, training=True, augment=[], seed=0)
            order = rows.numpy()[:, 0].tolist()
            assert sorted(order) == list(range(8)) != order
            close(images.numpy().mean(axis=(1, 2)), rows.numpy(), 1e-4)

    def test_copies_of_held_out_images_are_not_learned_from(
        self, photos, more, tmp_path, asked, capsys, blank_pictures
    ):
        dataset = data.load(photos, validation_fraction=0.2)
        shutil.copytree(more, tmp_path, dirs_exist_ok=True)
        shutil.copy(dataset.validation.paths[0], tmp_path / "copy.jpg")
        options = SHORT | {"teacher": by_colour(), "unlabelled": tmp_path, "verbose": 2}
        training.train(student(), dataset, "distill_once", **options)
        assert 12 + 12 in asked and "1 unlabelled" in "".join(capsys.readouterr())

    @pytest.mark.parametrize("form", [np.array, tf.data.Dataset.from_tensor_slices])
    def test_nor_are_they_from_arrays_or_streams(self, form, tmp_path):
        images = pixels(9)
        own, held = (pipeline.as_split(form(part)) for part in (images[:2], images[2:5]))
        dataset = data.Dataset("noise", [], own, held)
        course = distillation_inputs(dataset, by_colour(), form(images))
        course.begin(training.RunFolder(tmp_path), dataset, data.Provenance(), False, print)
        [found] = data.prepare(course.pool(own).relabelled(np.zeros((6, 3))), student())
        close(found[0].numpy(), images[[0, 1, 5, 6, 7, 8]])

    def test_answers_for_other_classes_are_not_used(self, tmp_path, shown, blank_pictures):
        dataset = data.Dataset("noise", [], array_split(pixels(8), None, []))
        for names in (list("abcde"), list("abcdef")):
            teacher = trained(student(class_names=names))
            options = FROM_SCRATCH | {"teacher": teacher, "callbacks": at(0, 0, interrupt)}
            with pytest.raises(KeyboardInterrupt):
                training.train(None, dataset, "distill_once", tmp_path, augment=[], **options)
        images, targets = shown[-1][:2]
        close(targets, special.softmax(teacher.predict_on_batch(images) / 2, axis=1))

    @pytest.mark.slow
    def test_an_unlabelled_file_that_goes_bad_costs_only_itself(
        self, photos, more, tmp_path, blank_pictures
    ):
        extra = shutil.copytree(more, tmp_path / "more")
        job = (photos, "distill", tmp_path / "run")
        options = SHORT | {"teacher": by_colour(), "epochs": 3}
        spoil = at(1, 0, lambda _: (extra / "3.png").write_bytes(b"gone"))
        with pytest.warns(UserWarning, match="3.png"):
            run = training.train(student(), *job, unlabelled=extra, callbacks=spoil, **options)
        assert run.metrics["epochs"] == 3
        sound = data.load(extra, validation_fraction=0, skip_corrupt=True)
        assert training.train(student(), *job, unlabelled=sound, **options).metrics == run.metrics

    def test_a_folder_refuses_another_teacher_or_other_images(
        self, photos, more, tmp_path, blank_pictures
    ):
        def run(teacher, unlabelled=more):
            options = SHORT | {"epochs": 1, "teacher": teacher, "unlabelled": unlabelled}
            return training.train(student(), photos, "distill_once", tmp_path, **options)

        run(trained(student(), 1))
        assert "12 images" in json.loads((tmp_path / "settings.json").read_text())["unlabelled"]
        with pytest.raises(ValueError, match="teacher.test_answers: was"):
            run(trained(student(), 2))
        with pytest.raises(ValueError, match="unlabelled: was"):
            run(trained(student(), 1), None)

    def test_a_new_student_and_a_trained_one_get_their_own_rates(self, photos, tmp_path):
        def recipe(start, dataset=photos, **overrides):
            dataset = data.load(dataset)
            course = distillation_inputs(dataset, by_colour(), None)
            return resolve_recipe(start, dataset, "distill", overrides, course)[0]

        for start in (None, "vit_compact", student()):
            assert (recipe(start).optimizer, recipe(start).steps) == ("muon", 4000)
        assert recipe(trained(student()).reconfigure(num_classes=5)).optimizer == "adamw"
        assert (recipe(None, epochs=3).epochs, recipe(None, epochs=3).steps) == (3, None)
        assert recipe("dinov2_s14", load_weights=False).optimizer == "muon"
        assert (recipe("dinov2_s14").optimizer, recipe("dinov2_s14").epochs) == ("adamw", 10)
        photo(90, 120).save(tmp_path / "large.jpg")
        assert (recipe(None).image_size, recipe(None, tmp_path).image_size) == (None, (64, 64))

    def test_what_cannot_work_says_why(self, photos, more, monkeypatch):
        own, usual = student(), {"teacher": by_colour()}
        shuffled = tf.data.Dataset.from_tensor_slices(pixels(20)).shuffle(20)
        for model, options, message in [
            (None, {"recipe": "distill"}, "needs a `teacher`"),
            (None, {"unlabelled": more}, "need a `teacher`"),
            (None, usual | {"unlabelled": shuffled}, "Remove its `shuffle`"),
            (None, usual | {"architecture": {"lora_rank": 2}}, "weights random"),
            (own, {"teacher": student()}, "never trained"),
            (trained(own), {"teacher": own}, "teach itself"),
            (own, {"teacher": tiny(num_classes=0)}, "no head"),
            (own, {"teacher": trained(tiny(num_classes=5))}, "both need `class_names`"),
            (own, {"teacher": trained(tiny(class_names=["red", "blue"]))}, "not know: 'green'"),
            (own, {"teacher": tiny(task="regression")}, "must classify"),
            (student(multi_label=True), {"teacher": own}, "picks one class"),
            (own, usual | {"recipe": "linear_probe"}, "logits alone"),
            (own, usual | {"balance_classes": True}, "logits alone"),
        ]:
            with pytest.raises(ValueError, match=message):
                training.train(model, photos, **options, **SHORT)
        monkeypatch.setenv("KERAS_VIT_MAX_TEACHER_TARGETS", "20")
        with pytest.raises(ValueError, match="KERAS_VIT_MAX_TEACHER_TARGETS"):
            training.train(own, photos, **usual, **SHORT)
