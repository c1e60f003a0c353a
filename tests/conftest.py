import gc
import os
from unittest import mock

import keras
import pytest

from keras_vit import plotting
from keras_vit.training import anomalies, report_page, results
from keras_vit.training.procedures.pretraining import Autoencoding
from tests.helpers import QUICK_JAX

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.

# Importing and tracing make millions of objects, and Python would collect after every 700.
gc.set_threshold(100_000)

if keras.config.backend() != "tensorflow":
    # TensorFlow only reads the images here, and rewriting for oneDNN slows each pass's start.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

if keras.config.backend() == "jax":
    import jax

    # XLA reads its flags once. TensorFlow's own XLA must not see them, since it lacks one.
    with mock.patch.dict(os.environ, QUICK_JAX):
        jax.jit(lambda x: x + 1)(0)


@pytest.fixture(scope="session", autouse=True)
def _compile_once(tmp_path_factory):
    """Many tests build the same model, whose steps JAX would compile for each of them."""
    if keras.config.backend() == "jax":
        settings = {
            "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
            "jax_persistent_cache_min_compile_time_secs": 0,
        }
        for name, value in settings.items():
            jax.config.update(name, value)
            os.environ[name.upper()] = str(value)  # For the processes that tests start.


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps scans and unpacked archives out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_VIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _unoptimised_pipelines(request):
    """tf.data optimises a pipeline's functions anew for each pass, which is a third of a tiny run.

    It leaves alone a function with this attribute, which one that returns int32 cannot have. The
    tests in tests/data get the pipelines that users get.
    """
    from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper

    wrap = StructuredFunctionWrapper.__init__

    def with_attribute(self, *arguments, defun_kwargs=None, **options):
        attributes = (defun_kwargs or {}) | {"experimental_ints_on_device": True}
        wrap(self, *arguments, defun_kwargs=attributes, **options)
        if any(output.dtype.name == "int32" for output in self.function.outputs):
            wrap(self, *arguments, defun_kwargs=defun_kwargs, **options)

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "data":
            patch.setattr(StructuredFunctionWrapper, "__init__", with_attribute)
        yield


@pytest.fixture(autouse=True)
def _no_anomaly_statistics(request, monkeypatch):
    """They take two more passes in each run. Tests of tasks, commands and releases keep them."""
    if request.path.parent.name in ("training", "evaluation", "data", "models", "backend"):
        monkeypatch.setattr(anomalies, "fit_gaussians", lambda *_: False)


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache, for a test that looks into it."""
    monkeypatch.setenv("KERAS_VIT_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def blank_pictures(monkeypatch):
    """Drawing a run's pictures takes longer than a tiny run does."""
    for name in ("curves", "predictions"):
        monkeypatch.setattr(results, name, lambda *_: plotting.new_figure(1, 1))
    monkeypatch.setattr(Autoencoding, "plot", lambda *_: None)
    monkeypatch.setattr(report_page, "page", lambda *_: "")
