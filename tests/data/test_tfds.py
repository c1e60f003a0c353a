"""A real TFDS data set, built in a temporary folder."""

import importlib.util
import inspect
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from keras_vit import data, evaluation, training
from keras_vit.data.readers import tfds_labels
from keras_vit.data.sources import streams
from keras_vit.evaluation.vtab_tasks import VTAB_TASKS
from tests.colour_patches import ColourPatches, Rectangles, Trimaps
from tests.data.test_boxes import assert_on_their_objects, detector
from tests.helpers import COLOURS, tiny
from tests.scenes import PAINTS


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    config = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
    ColourPatches(data_dir=folder).download_and_prepare(download_config=config)
    Trimaps(data_dir=folder).download_and_prepare(download_config=config)
    return folder


@pytest.mark.slow_to_compile
def test_fit_learns_a_tfds_data_set(data_dir):
    colours = data.load("colour_patches", data_dir=data_dir)
    assert colours.class_names == list(COLOURS)
    assert np.bincount(colours.validation.labels).tolist() == [2, 2, 2]
    model = tiny(class_names=colours.class_names)
    model.compile(training.AdamW(1e-2))
    model.fit(
        data.prepare(colours.train, model, 9, training=True), epochs=3, shuffle=False, verbose=0
    )
    report = evaluation.evaluate(model, colours.test)
    assert (report.accuracy, report.examples) == (1, 15)
    own = tfds.load("colour_patches", split="test", as_supervised=True, data_dir=data_dir)
    assert model.evaluate(data.prepare(own, model, 4), verbose=0)[1] == 1


@pytest.mark.any_backend
class TestLoading:
    def test_each_pass_has_every_image_in_a_new_order(self, data_dir, monkeypatch):
        monkeypatch.setattr(streams, "SHUFFLE_BYTES", 5000)
        split = data.load("colour_patches", data_dir=data_dir, validation_fraction=0).train
        batches = data.prepare(split, tiny(), 60, training=True, augment=[])
        first, second = (next(iter(batches))[0].numpy()[:, 0, 0].tolist() for _ in range(2))
        stored = next(iter(data.prepare(split, tiny(), 60)))[0].numpy()[:, 0, 0].tolist()
        assert first != second and sorted(first) == sorted(second) == sorted(stored)

    def test_a_run_trains_on_it(self, data_dir):
        colours = data.load("colour_patches", data_dir=data_dir)
        run = training.train(tiny(), colours, epochs=3, learning_rate=2e-3, verbose=0)
        assert run.metrics["test_accuracy"] == 1

    def test_masks(self, data_dir, monkeypatch, blank_pictures):
        monkeypatch.setitem(
            tfds_labels._CLASSES, "trimaps", tfds_labels._CLASSES["oxford_iiit_pet"]
        )
        pets = data.load("trimaps", data_dir=data_dir, task="segmentation")
        assert pets.class_names == ["pet", "background", "border"]
        model = tiny(task="segmentation", class_names=pets.class_names, interpolation="nearest")
        images, masks = next(iter(data.prepare(pets.train, model, training=True)))
        assert np.array_equal(images, PAINTS[masks]) and len(masks) == 11
        run = training.train(model, pets, epochs=4, learning_rate=3e-3, verbose=0)
        report = evaluation.evaluate(run.model, pets.test)
        # The test images are in the training split too, so the run has left those copies out.
        assert report.pixel_accuracy > 0.5 and (report.examples, report.left_out) == (3, 0)

    def test_boxes(self, data_dir):
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        Rectangles(data_dir=data_dir).download_and_prepare(download_config=config)
        found = data.load("rectangles", data_dir=data_dir, task="detection")
        assert found.test is None and found.full_train.targets.store.rows[:, 5].any()
        for split in found.splits.values():
            assert_on_their_objects(data.prepare(split, detector(), training=True))

    def test_numbers(self, data_dir):
        with pytest.raises(ValueError, match=r"suit regression are \['label', 'weight', 'pose'\]"):
            data.load("trimaps", data_dir=data_dir, task="regression")
        found = data.load(
            "trimaps", data_dir=data_dir, task="regression", label_column=["weight", "pose"]
        )
        assert found.class_names == ["weight", "pose_0", "pose_1"]
        assert sorted(found.test.labels.tolist()) == [[0, 0, 0], [0.5, 1, -1], [1, 2, -2]]
        model = tiny(task="regression", class_names=found.class_names)
        model.compile()
        model.fit(data.prepare(found.train, model, training=True), verbose=0)
        assert model.get_weights()[-2] == pytest.approx(found.train.labels.mean(axis=0))

    def test_a_misspelt_name_gets_the_nearest(self, data_dir):
        with pytest.raises(ValueError, match="Did you mean 'oxford_iiit_pet'"):
            data.load("oxford_iit_pet", data_dir=data_dir)

    def test_a_failed_download_is_explained(self, data_dir, tmp_path, monkeypatch):
        def fail(*_):
            raise ConnectionError("no route")

        monkeypatch.setattr(ColourPatches, "_split_generators", fail)
        with pytest.raises(OSError, match="could not download or prepare colour_patches: no route"):
            data.load("colour_patches", data_dir=tmp_path)

    def test_a_half_imported_tfds_gets_the_cure(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "tensorflow_datasets", type(sys)("tensorflow_datasets"))
        with pytest.raises(ImportError, match='pip install "tensorflow-metadata<1.21"'):
            data.load("colour_patches")

    def test_builders_that_need_opencv_fail_before_their_download(self, tmp_path, monkeypatch):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "cv2" or None)
        needing = set()
        for name, task in VTAB_TASKS.items():
            kind = tfds.builder_cls(task.source.split(":")[0].split("/")[0])
            if "lazy_imports.cv2" in inspect.getsource(inspect.getmodule(kind)):
                needing.add(name)
                with pytest.raises(ImportError, match="pip install opencv-python-headless"):
                    task.load(name, tmp_path)
        assert needing == {"sun397", "kitti_distance", "retinopathy"}
