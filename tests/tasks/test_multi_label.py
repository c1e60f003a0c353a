import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_vit import ViTConfig, data
from keras_vit.backend.tf_data import tf
from keras_vit.data import Split
from keras_vit.data.holdout import hold_out
from keras_vit.data.pipeline import as_split
from tests.helpers import array_split, pixels

pytestmark = pytest.mark.any_backend

HOT = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 0]], "float32")


def split(labels):
    return array_split(pixels(len(labels)), np.array(labels), list("abc"))


def test_class_weights():
    assert split([0, 0, 0, 2]).class_weights() == pytest.approx({0: 2 / 3, 1: 1, 2: 2})
    assert split(np.eye(3)[[0, 0, 0, 2]]).class_weights() == pytest.approx({0: 2 / 3, 1: 1, 2: 2})
    assert split(HOT).class_weights() == pytest.approx({0: 1 / 3, 1: 3, 2: 1})
    with pytest.raises(ValueError, match="need labels"):
        as_split(pixels()).class_weights()


def test_several_labels_are_told_from_one_hot_and_soft_ones():
    for labels, expected in ((HOT, True), (np.eye(3), False), (HOT * 0.9, False)):
        arrays = pixels(len(labels)), labels
        assert as_split(arrays).multi_label == expected
        assert as_split(tf.data.Dataset.from_tensor_slices(arrays)).multi_label == expected
    assert split(HOT).subset([1, 2]).multi_label and not data.load().multi_label
    assert Split.fingerprint(split(HOT)) != Split.fingerprint(split(HOT[:, ::-1]))


@given(
    st.lists(st.lists(st.booleans(), min_size=5, max_size=5), max_size=30), st.floats(0.01, 0.99)
)
def test_holding_out_loses_no_image_and_no_class(rows, fraction):
    labels = np.array([*rows, [0] * 5], "float32")
    whole = array_split(np.arange(len(labels)), labels, list("abcde"))
    parts = [part for part in hold_out(whole, fraction, 0) if part is not None]
    assert sorted(np.concatenate([part.images.pixels for part in parts])) == list(
        range(len(labels))
    )
    assert (parts[0].labels.any(axis=0) == labels.any(axis=0)).all()
    assert all(
        part.multi_label and (labels[part.images.pixels] == part.labels).all() for part in parts
    )


def test_a_rare_label_is_held_out_in_proportion():
    labels = np.array([[1, 0, 0]] * 180 + [[1, 1, 0]] * 20)
    assert hold_out(split(labels), 0.1, 0)[1].labels.sum(axis=0).tolist() == [20, 2, 0]


def test_labels_go_to_the_outputs_of_their_names_and_need_a_sigmoid_head():
    config = ViTConfig(image_size=16, class_names=list("bxca"), multi_label=True)
    _, labels = next(data.prepare(split(HOT), config).as_numpy_iterator())
    assert labels.tolist() == [[1, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0]]
    with pytest.raises(ValueError, match="multi_label=True"):
        data.prepare(split(HOT), config.replace(multi_label=False), training=True)
    with pytest.raises(ValueError, match="4 unnamed classes and the data has 3"):
        data.prepare(split(HOT), config.replace(class_names=None))


@pytest.mark.any_backend
def test_the_flag_and_the_task_follow_each_other():
    several = ViTConfig(task="multi_label")
    assert several.multi_label is True
    for one in (
        dataclasses.replace(several, multi_label=False),
        several.replace(multi_label=False),
    ):
        assert (one.task, one.multi_label) == ("classification", False)
        assert one.replace(task="multi_label") == several
