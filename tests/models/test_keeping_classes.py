"""A head keeps what it knows of a class while others come and go."""

import numpy as np
import pytest

from keras_vit import data, training
from tests.helpers import close, colour_folder, numpy, pixels, tiny, trained
from tests.scenes import shades

pytestmark = pytest.mark.any_backend


@pytest.mark.parametrize(
    "settings", [{}, {"pre_logits_dim": 8, "multi_label": True}, {"task": "segmentation"}]
)
def test_kept_classes_have_their_old_logits(settings):
    model = trained(tiny(class_names=["a", "b", "c"], **settings))
    grown = model.reconfigure(class_names=["new", "c", "a"], keep_classes=True)
    assert grown.config.task == model.config.task
    close(numpy(grown(pixels())), numpy(model(pixels()))[..., [1, 2, 0]] * [0, 1, 1])
    assert not numpy(model.reconfigure(class_names=["new", "c", "a"])(pixels())).any()


def test_renaming_changes_only_names():
    model = trained(tiny())
    named = model.reconfigure(rename_classes={0: "cat", "2": "dog"})
    assert named.class_names == ["cat", "1", "dog"]
    both = named.reconfigure(
        rename_classes={"cat": "lion"}, class_names=["dog", "lion"], keep_classes=True
    )
    close(both(pixels()), numpy(model(pixels()))[:, [2, 0]])
    for changes, message in (
        ({"rename_classes": {"cta": "x"}}, "no class 'cta'. Did you mean 'cat'"),
        ({"rename_classes": {"cat": "dog"}}, "Two classes would be called 'dog'"),
        ({"class_names": ["x", "y"], "keep_classes": True}, "that the model has some of"),
        ({"task": "regression", "keep_classes": True}, "that another task could keep"),
    ):
        with pytest.raises(ValueError, match=message):
            named.reconfigure(**changes)


def test_a_new_target_gets_its_own_scale():
    (images, targets), model = shades(8), trained(tiny(task="regression", class_names=["share"]))
    model.get_layer("target_scale").adapt([1, 3])
    grown = model.reconfigure(class_names=["price", "share"], keep_classes=True)
    grown.compile()
    grown.fit(images, targets, verbose=0)
    assert grown.get_weights()[-2] == pytest.approx([targets[:, 0].mean(), 2])


def test_a_run_keeps_the_classes_that_it_knows_and_says_so(tmp_path, capsys, blank_pictures):
    dataset = data.load(colour_folder(tmp_path / "photos", 3))
    (start := trained(tiny(class_names=["red", "pink", "blue"]))).save(tmp_path / "a.keras")
    still = {"epochs": 1, "learning_rate": 1e-9, "probe_first": False, "verbose": 2}
    with pytest.warns(UserWarning):
        run = training.train(tmp_path / "a.keras", dataset, **still)
    said = (
        "keeps what it knows of 'blue', 'red'. It learns 'green' from the start. It forgets 'pink'"
    )
    assert said in capsys.readouterr().out
    kernel = start.get_layer("head").get_weights()[0]
    kept = kernel[:, [2, 1, 0]] * np.array([1, 0, 1]) / run.metrics["temperature"]
    close(run.model.get_layer("head").get_weights()[0], kept)
