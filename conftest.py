"""Set-up shared by the tests and by the docstrings' examples."""

import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Tiny models take longer to optimise than to run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# No library is to ask a cloud's metadata server where it runs.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
# Some tests import the hub's client before this package can turn its telemetry off.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_XET_TELEMETRY_ENABLED="0")

import hypothesis
import keras
import numpy as np
import pytest

import keras_vit

collect_ignore = ["tests/colab"]  # `make test-colab` runs it in an environment of its own.

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by these marks.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.any_backend)
        if item.get_closest_marker("slow_to_compile") and keras.config.backend() != "torch":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(keras=keras, keras_vit=keras_vit, np=np)
    keras.utils.set_random_seed(0)
    # Keras collects garbage often, and each time would walk through three frameworks' objects.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def research_data() -> Path:
    """The folder with imagenet500/ and its reference CSV; see docs/development.md."""
    if not os.environ.get("KERAS_VIT_TEST_DATA"):
        pytest.skip("KERAS_VIT_TEST_DATA is unset, and these images may not be redistributed")
    return Path(os.environ["KERAS_VIT_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def _no_tfds_bucket() -> Iterator[None]:
    """TFDS would otherwise look for each data set in its public bucket, or download it."""
    from tensorflow_datasets.core.download import DownloadManager
    from tensorflow_datasets.core.utils import gcs_utils

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)
        for name in ("download", "download_and_extract"):
            patch.setattr(DownloadManager, name, lambda *_: pytest.fail("A test tried to download"))
        yield
