import os

import pytest

from keras_vit import plotting
from keras_vit.training import report_page, results
from keras_vit.training.procedures.pretraining import Autoencoding

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps scans and unpacked archives out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_VIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
