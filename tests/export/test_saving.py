"""Each exported file, run by its own runtime, against the NumPy reference."""

import contextlib
import errno
import json
import os
import subprocess
import sys

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_vit import BiT, export
from keras_vit.backend import precision, replicas
from keras_vit.export import converters, libraries, second_process, verification
from tests import reference
from tests.helpers import arrays, close, numpy, pixels, tiny, trained

converts_in_process = pytest.mark.skipif(
    keras.config.backend() != "tensorflow", reason="Other backends hand the work to TensorFlow"
)


def run(path, images):
    images = images.astype("float32")
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(["logits"], {"images": images})[0]
    if path.suffix == ".tflite":
        assert b"Flex" not in path.read_bytes()  # Built-in operations only.
        return Interpreter(str(path)).get_signature_runner()(images=images)["logits"]
    return tf.saved_model.load(path).signatures["serving_default"](images=images)["logits"].numpy()


@pytest.mark.slow_to_compile
def test_any_backends_model_exports_with_its_names_and_resizing_rule(tmp_path):
    model = trained(tiny(class_names=["cat", "鳥"], lora_rank=2, crop_fraction=0.8))
    done = export.save(model, tmp_path / "new" / "a.onnx", merge_tokens=2)
    expected = reference.logits(pixels(5), arrays(model), model.config.replace(merge_tokens=2))
    close(run(done.path, pixels(5)), expected, 1e-4)
    notes = json.loads(done.description.read_text())
    assert notes["class_names"] == ["cat", "鳥"] and notes["input"]["shape"] == [None, 16, 16, 3]
    assert notes["output"] == {"name": "logits", "activation": "softmax"}
    assert (notes["resize"]["rule"], notes["resize"]["size"]) == (
        "cover_then_center_crop",
        [20, 20],
    )
    assert sorted(path.name for path in done.path.parent.glob("[!.]*")) == ["a.onnx", "a.onnx.json"]
    assert (model.config.lora_rank, model.config.merge_tokens) == (2, 0)


@converts_in_process
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.tflite", {"merge_tokens": 3, "pooling": "average"}),
        ("a", {"merge_tokens": 3}),
        ("a.tflite", {"mlp": "locality", "variable_size": True}),
        ("a.onnx", {"mlp": "locality", "positions": "relative"}),
    ],
)
def test_a_format_takes_any_batch_size(tmp_path, name, settings):
    model = trained(tiny(**settings))
    export.save(model, tmp_path / name)
    for images in (pixels(1), pixels(5)):
        expected = reference.logits(images, arrays(model), model.config)
        close(run(tmp_path / name, images), expected, 1e-4)


@converts_in_process
def test_a_merging_graph_is_small_and_standard_and_right_in_both_runtimes(tmp_path):
    model = trained(tiny(num_layers=3, merge_tokens=(3, 2, 0)))
    path = export.save(model, tmp_path / "a.onnx").path
    nodes = onnx.load(path).graph.node
    kinds = [node.op_type for node in nodes]
    assert {node.domain for node in nodes} == {""} and len(nodes) < 300
    assert kinds.count("LayerNormalization") >= 6 and kinds.count("Gelu") == 3

    openvino = libraries.load("openvino").Core()
    compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for images in (pixels(1), pixels(5), pixels(8)):
        expected = reference.logits(images, arrays(model), model.config)
        close(run(path, images), expected, 1e-4)
        close(compiled(images.astype("float32"))[0], expected, 1e-4)


def with_outliers():
    """A norm's few large channels, which the next weights undo, are what defeats plain int8."""
    model = tiny(hidden_dim=128, mlp_dim=512, num_classes=20)
    model.get_layer("head").kernel.assign(np.random.default_rng(0).normal(0, 0.1, (128, 20)))
    large, block = np.where(np.arange(128) < 2, 300.0, 1.0), model.get_layer("block_0")
    block.mlp_norm.gamma.assign(large)
    block.mlp.expand.kernel.assign(numpy(block.mlp.expand.kernel) / large[:, None])
    return model


@converts_in_process
@pytest.mark.parametrize("name", ["a.onnx", pytest.param("a.tflite", marks=pytest.mark.slow)])
def test_int8_and_merging_combine(tmp_path, name):
    model = tiny(hidden_dim=128, mlp_dim=512, num_classes=20)
    model.get_layer("head").kernel.assign(np.random.default_rng(0).normal(0, 0.1, (128, 20)))
    with pytest.warns(UserWarning, match="only on made-up images"):
        path = export.save(model, tmp_path / name, int8=True, merge_tokens=2).path
    expected = reference.logits(pixels(5), arrays(model), model.config.replace(merge_tokens=2))
    assert np.corrcoef(run(path, pixels(5)).ravel(), expected.ravel())[0, 1] > 0.99
    assert path.stat().st_size < 1.5 * model.count_params()


@converts_in_process
def test_calibrated_int8_survives_outliers_and_runs_as_integers(tmp_path, monkeypatch):
    model, images = with_outliers(), pixels(12, seed=1)
    done = export.save(model, tmp_path / "a.onnx", int8=True, images=pixels(16))
    expected = reference.logits(images, arrays(model), model.config)
    assert done.agreement > 0.8 and done.path.stat().st_size < 1.5 * model.count_params()
    for has_vnni, runtime in ((False, "onnxruntime"), (True, "openvino")):
        monkeypatch.setattr(
            sys.modules["keras_vit.export.load"], "has_vnni", lambda found=has_vnni: found
        )
        loaded = export.load(done.path)
        assert loaded.runtime == runtime
        assert np.linalg.norm(loaded.predict(images) - expected) < 0.1 * np.linalg.norm(expected)

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(done.path, options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert "DequantizeLinear" not in kinds and "DynamicQuantizeLinear" not in kinds


@converts_in_process
@pytest.mark.parametrize("name", ["a.onnx", "a.tflite"])
def test_a_resnet_exports(tmp_path, name):
    model = trained(BiT(depths=(1,), width=8, groups=2, image_size=16, num_classes=3))
    export.save(model, tmp_path / name)
    close(run(tmp_path / name, pixels(3)), model(pixels(3)).numpy(), 1e-4)


@converts_in_process
def test_a_wrong_result_is_not_put_in_place(tmp_path, monkeypatch):
    model, convert = trained(tiny()), converters.convert
    earlier = export.save(model, tmp_path / "a.onnx").path.read_bytes()
    monkeypatch.setattr(converters, "convert", lambda _, *rest: convert(trained(tiny(), 1), *rest))
    with pytest.raises(ValueError, match="away from the Keras model's.*nothing was written"):
        export.save(model, tmp_path / "a.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == earlier
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.onnx", "a.onnx.json"]


@converts_in_process
def test_a_file_that_changes_the_answers_for_real_images_is_refused(tmp_path):
    model, images = trained(tiny(num_classes=30)), pixels(40)
    mean = reference.logits(images, arrays(model), model.config).mean(axis=0)
    model.get_layer("head").bias.assign_sub(mean.astype("float32"))
    with pytest.raises(ValueError, match="prediction for only .* of the 40 images.*Merge fewer"):
        export.save(model, tmp_path / "a.onnx", merge_tokens=8, images=images)
    assert not (tmp_path / "a.onnx").exists()


@converts_in_process
def test_int8_that_no_answers_vouch_for_must_be_close(tmp_path, monkeypatch):
    model, convert = trained(tiny(num_layers=1)), converters.convert
    louder = model.reconfigure()  # Its answers are the same, and its logits are 40% larger.
    louder.get_layer("head").set_weights([1.4 * x for x in model.get_layer("head").get_weights()])
    monkeypatch.setattr(converters, "convert", lambda _, *rest: convert(louder, *rest))
    with pytest.raises(ValueError, match="Or pass at least 40 real images"):
        export.save(model, tmp_path / "a.tflite", int8=True, images=pixels(3))
    assert export.save(model, tmp_path / "a.tflite", int8=True, images=pixels(40)).error > 0.3


def test_the_reference_is_exact_and_leaves_the_users_precision_alone(monkeypatch):
    backend = keras.config.backend()
    if backend == "torch":
        import torch

        kinds = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.conv)
        users, exact = torch.backends.flags(fp32_precision="tf32"), ["ieee"] * 3
    elif backend == "jax":
        import jax

        users, exact = jax.default_matmul_precision("bfloat16"), "highest"
    else:
        users, exact = contextlib.nullcontext(), False

    def setting():
        if backend == "torch":
            return [kind.fp32_precision for kind in kinds]
        if backend == "jax":
            return jax.config.jax_default_matmul_precision
        return tf.config.experimental.tensor_float_32_execution_enabled()

    seen, at_first = [], setting()
    monkeypatch.setattr(replicas, "forward", lambda _, x, *a, **k: seen.append(setting()) or x)
    with users:
        before = setting()
        verification.outputs(None, pixels(1))
        with pytest.raises(KeyError), precision.full_float32():
            raise KeyError
        assert seen == [exact] and setting() == before != exact
    assert setting() == at_first


@pytest.mark.any_backend
def test_a_full_disk_in_the_second_process_gets_our_message(tmp_path, monkeypatch):
    stderr = f"variables.data; {os.strerror(errno.ENOSPC)}\n" + "A long traceback\n" * 500
    monkeypatch.setattr(converters, "convert", second_process.convert)
    monkeypatch.setattr(
        subprocess, "run", lambda x, **_: subprocess.CompletedProcess(x, 1, "", stderr)
    )
    with pytest.raises(OSError, match=r"Could not write .*pets: No space left.*Make room"):
        export.save(tiny(num_layers=1), tmp_path / "pets")
    assert not list(tmp_path.iterdir())


@pytest.mark.any_backend
def test_what_cannot_work_is_refused_before_converting(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").touch()
    for name, options, message in [
        ("a.pt", {}, "names no format"),
        ("a", {"int8": True}, "For int8, export .onnx or .tflite"),
        ("photos", {}, "exists and is no earlier export"),
        ("a.onnx", {"merge_tokens": -1}, "`merge_tokens`"),
    ]:
        with pytest.raises(ValueError, match=message):
            export.save(tiny(), tmp_path / name, **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["photos", "cat.jpg"]
