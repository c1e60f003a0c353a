"""DINOv3 never gets float16 by this package's choice. The GPU is a stand-in."""

import keras
import pytest

from keras_vit import training
from keras_vit.backend import Placement, devices, hardware
from tests.helpers import tiny

pytestmark = pytest.mark.any_backend
EXPECTED = {"dinov3": "float32", "dinov2": "mixed_float16"}


@pytest.fixture(autouse=True)
def t4(monkeypatch):
    for name in ("_jax", "_torch", "_tensorflow", "_tensorflow_device"):
        monkeypatch.setattr(hardware, name, lambda *_: hardware.Hardware("gpu", "T4", 1, 7.5))
    monkeypatch.setattr(devices, "_asked", {})
    yield
    keras.config.set_dtype_policy("float32")


def policies(model):
    return {model.dtype_policy.name, model.get_layer("block_0").dtype_policy.name}


@pytest.mark.parametrize("family", EXPECTED)
def test_each_choice_of_precision_suits_the_family(family):
    model, plan = tiny(family=family, num_layers=1), Placement.for_run(None)
    assert policies(model.reconfigure(dtype="auto")) == {EXPECTED[family]}
    assert policies(plan.place(model)) == {EXPECTED[family]}  # As a teacher is placed.
    plan.adopt(model, "float32")
    plan.resume_in("mixed_float16")
    assert plan.devices.precision == EXPECTED[family]
    training.setup_devices(verbose=False)
    assert policies(tiny(family=family, num_layers=1)) == {EXPECTED[family]}


def test_bfloat16_and_the_users_own_choice_stay():
    training.setup_devices(precision="mixed_float16", verbose=False)
    model = tiny(family="dinov3", num_layers=1)
    assert policies(Placement.for_run(model).place(model)) == {"mixed_float16"}
    assert hardware.Hardware("gpu", "L4", 1, 8.9).precision(model.config) == "mixed_bfloat16"
