"""Several devices and hosts against one device, and the choice among mocked hardware."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from keras_vit import training
from keras_vit.backend import devices, hardware
from tests import reference
from tests.helpers import QUICK_JAX, QUICK_START, ROOT, arrays, close, pixels, python, tiny
from tests.training import on_devices

pytestmark = pytest.mark.usefixtures("blank_pictures")

BACKEND = keras.config.backend()
MAIN = "from tests.training import on_devices; on_devices.main()"


def only(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"This is for {backends}")


@pytest.fixture(scope="module")
def one_device():
    return {"fit": on_devices.fit(), "run": on_devices.run(None)}


def result(folder, host=0):
    return json.loads((folder / f"host_{host}.json").read_text())


def same(found, expected):
    for key in expected.keys() - {"seen"}:
        close(found[key], expected[key])


@only("jax")
def test_each_layout_on_eight_devices_gives_one_devices_results(one_device, tmp_path):
    python(MAIN, "eight_jax_devices", tmp_path, JAX_NUM_CPU_DEVICES="8", **QUICK_JAX)
    found = result(tmp_path)
    same(found["default"], one_device["run"])
    assert found["left"] is None
    for layout in ("data", "sharded", "tensor"):
        same(found[layout], one_device["fit"])
        assert len(found[layout]["predictions"]) == 1003
    assert found["sharded"]["said"] == "8 × CPU (fully sharded) in float32"
    assert found["sharded"]["share"] <= 1 / 6 and found["tensor"]["share"] < 0.55
    endings = ["`batch_size` of 8 or 12.", "drop_remainder=True)`.", "number of devices, 8."]
    assert all(map(str.endswith, found["refusals"], endings)) and len(found["one"]) == 1


@only("tensorflow")
@pytest.mark.slow
def test_two_tensorflow_devices_give_one_devices_results(one_device, tmp_path):
    python(MAIN, "two_tensorflow_devices", tmp_path)
    found = result(tmp_path)
    same(found["default"], one_device["run"])
    same(found["data"], one_device["fit"])
    assert found["left"] is None and found["overflow_skipped"]
    assert found["data"]["said"] == "2 × CPU (data-parallel) in float32"


def two_hosts(*arguments, job="host"):
    """Starts two processes that bind and connect to loopback alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "KERAS_DISTRIBUTION_JOB_ADDRESSES": f"127.0.0.1:{port}",
        "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "GLOO_SOCKET_IFNAME": "lo",
        "KERAS_BACKEND": BACKEND,
    }
    code = f"{QUICK_START}from tests.training import loopback; {MAIN}"
    return [
        subprocess.Popen(
            [sys.executable, "-c", code, job, *map(str, arguments)],
            env=os.environ | shared | {"KERAS_DISTRIBUTION_PROCESS_ID": index},
            cwd=ROOT,
        )
        for index in "01"
    ]


def statuses(hosts, waited):
    try:
        return [host.wait(timeout=240) for host in waited]
    finally:
        for host in hosts:
            host.kill()
            host.wait()


@only("jax", "torch")
@pytest.mark.skipif(sys.platform != "linux", reason="The loopback interface is named for Linux")
@pytest.mark.slow
def test_two_hosts_resume_after_a_kill_and_give_one_hosts_results(one_device, tmp_path):
    layout = "sharded" if BACKEND == "jax" else "data"
    hosts = two_hosts(tmp_path, layout, "yes")
    assert statuses(hosts, hosts[1:]) == [-9] and (tmp_path / "checkpoint.npz").exists()

    hosts = two_hosts(tmp_path, layout, "no")
    assert statuses(hosts, hosts) == [0, 0]
    first, second = result(tmp_path, 0), result(tmp_path, 1)
    for found in (first, second):
        assert found["steps"] == [1, 3] and "2 × CPU on 2 hosts" in found["data"]["said"]
        same(found["default"], one_device["run"])
        same(found["data"], one_device["fit"])
    assert sorted(first["data"]["seen"] + second["data"]["seen"]) == list(range(75))
    assert len(first["data"]["seen"]) == 40
    close(
        on_devices.flat(keras.models.load_model(tmp_path / "model.keras")),
        first["default"]["weights"],
    )


@pytest.mark.slow
@only("jax", "tensorflow")
def test_numbers_and_masks_train_on_several_devices_as_on_one(tmp_path):
    python(MAIN, "other_tasks", tmp_path, JAX_NUM_CPU_DEVICES="8")
    same(result(tmp_path), on_devices.other_tasks())


@pytest.mark.slow
def test_small_models_train_on_several_devices_as_on_one(tmp_path):
    if BACKEND == "tensorflow":
        python(MAIN, "small_models", tmp_path)
    else:
        hosts = two_hosts(tmp_path, job="small_models_on_hosts")
        assert statuses(hosts, hosts) == [0, 0]
    found, expected = result(tmp_path), on_devices.small_models(tmp_path / "alone")
    same(found["students"], expected["students"])
    close(found["autoencoder"], expected["autoencoder"], 0.3)


@pytest.fixture
def restored(monkeypatch):
    monkeypatch.setattr(devices, "_asked", {})
    yield
    keras.config.set_dtype_policy("float32")


@only("jax")
@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({"platform": "tpu"}, "mixed_bfloat16"),
        ({"platform": "gpu", "compute_capability": "8.9"}, "mixed_bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, "mixed_float16"),
        ({"platform": "gpu", "compute_capability": "6.0"}, "mixed_float16"),
        ({"platform": "gpu", "compute_capability": "6.1"}, "float32"),
        ({"platform": "gpu", "compute_capability": "gfx90a"}, "float32"),
        ({"platform": "cpu"}, "float32"),
    ],
)
def test_the_precision_suits_the_device(monkeypatch, restored, capsys, device, expected):
    monkeypatch.setattr("jax.devices", lambda: [SimpleNamespace(device_kind="X", **device)])
    monkeypatch.setattr("jax.distributed.initialize", lambda **_: pytest.fail("No cluster is here"))
    assert training.setup_devices().precision == keras.config.dtype_policy().name == expected
    assert f" in {expected}" in capsys.readouterr().out


@pytest.mark.any_backend
def test_a_run_picks_a_precision_only_where_the_user_has_not(monkeypatch, restored, tmp_path):
    def computes_in(**settings):
        seen = []
        look = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(look.model.dtype_policy.name)
        )
        model = tiny(num_layers=1, num_classes=10, **settings)
        run = training.train(model, steps=1, warmup=0, callbacks=[look], verbose=0)
        assert run.model is model and model.get_layer("head").get_weights()[0].any()
        return seen[0], keras.config.dtype_policy().name

    monkeypatch.setattr(hardware, "find", lambda *_: hardware.Hardware("gpu", "T4", 1, 7.5))
    assert computes_in() == ("mixed_float16", "float32")
    assert computes_in(dtype="mixed_bfloat16") == ("mixed_bfloat16", "float32")
    training.setup_devices(precision="float32", verbose=False)
    assert computes_in() == ("float32", "float32")


@only("tensorflow")
def test_tensorflow_looks_for_a_tpu_only_when_told_of_one(monkeypatch, restored):
    import tensorflow as tf

    calls = []
    strategy = type("TPUStrategyV2", (), {"num_replicas_in_sync": 8})()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: tpu)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", calls.append)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", calls.append)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", lambda _: strategy)
    monkeypatch.setattr(tf.distribute, "experimental_set_strategy", calls.append)
    assert training.setup_devices(verbose=False).platform == "cpu" and not calls
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-8")
    assert str(training.setup_devices()) == "8 × TPU (data-parallel) in mixed_bfloat16"
    assert calls == ["local", "local", strategy]

    def fail(_):
        raise tf.errors.NotFoundError(None, None, "No kernel")

    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", fail)
    with pytest.raises(ValueError, match="cannot use the TPU 'other'.*\"jax\""):
        training.setup_devices(tpu="other")


def test_what_cannot_work_names_what_does(restored):
    cases = {
        "jax": [({"tpu": True}, "JAX sees only a CPU")],
        "tensorflow": [({"cluster": True}, "JAX or PyTorch"), ({"layout": "tensor"}, "needs JAX")],
        "torch": [({"tpu": True}, "but JAX can"), ({"layout": "sharded"}, "needs JAX")],
    }
    for options, message in cases[BACKEND]:
        with pytest.raises(ValueError, match=message):
            training.setup_devices(**options)


@pytest.mark.any_backend
def test_out_of_memory_names_the_options_and_the_run_resumes_with_them(tmp_path, one_device):
    def exhaust(epoch, _):
        if epoch:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 GB")

    with pytest.raises(MemoryError, match="device_batch_size.*rematerialize"):
        on_devices.run(tmp_path, callbacks=[keras.callbacks.LambdaCallback(exhaust)])
    same(on_devices.run(tmp_path, device_batch_size=4, rematerialize=True), one_device["run"])


@pytest.mark.any_backend
def test_an_epoch_of_a_run_is_the_mean_over_each_image_once():
    model, train = on_devices.new_model(), on_devices.split(5)
    logits = reference.logits(train.images.pixels, arrays(model), model.config)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(5), train.labels]
    dataset = on_devices.data.Dataset("made up", on_devices.NAMES, train)
    run = training.train(model, dataset, epochs=1, batch_size=8, augment=[], verbose=0)
    close(run.history["loss"], [losses.mean()])
    assert model.predict(pixels(3, (8, 8)), verbose=0).shape == (3, 3)
