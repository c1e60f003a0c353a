"""Two hosts, as threads, on a disk whose changes reach the second one late."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_vit.backend import replicas
from keras_vit.training import RunFolder, run_folder
from tests.training.shared_disk import cache_absence

pytestmark = pytest.mark.any_backend


@pytest.fixture
def on_two_hosts(monkeypatch):
    own, barrier, slots = threading.local(), threading.Barrier(2, timeout=20), [None, None]

    def gather(array):
        slots[own.index] = array
        barrier.wait()
        gathered = np.stack(slots)
        barrier.wait()
        return gathered

    def run(job):
        def host(index):
            own.index = index
            return job(index)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(host, range(2)))

    monkeypatch.setattr(replicas, "hosts", lambda: (getattr(own, "index", 0), 2))
    monkeypatch.setattr(replicas, "gather", gather)
    return run


@pytest.mark.parametrize(("seconds", "has_looked"), [(3600, False), (0.5, True)])
def test_hosts_agree_though_absence_is_cached(
    seconds, has_looked, on_two_hosts, tmp_path, monkeypatch
):
    def job(index):
        if has_looked:  # As the user's own code might.
            os.path.exists(tmp_path / "run")
        with RunFolder(tmp_path / "run") as folder:
            folder.claim({"recipe": {}}, lambda saved: saved)
            folder.check_free("history.json")
            seen = [folder.has("history.json")]
            if has_looked:
                os.path.exists(folder.path / "history.json")
            folder.write_json("history.json", [1, 2])
            with folder.part("probe") as inner:
                inner.write_json("history.json", [3])
                seen += [folder.has_work(), *(x.read_json("history.json") for x in (folder, inner))]
        return seen

    cache_absence(monkeypatch, tmp_path, seconds, lambda: replicas.hosts()[0])
    assert on_two_hosts(job) == [[False, True, [1, 2], [3]]] * 2


def test_a_host_reads_no_stale_content_and_a_folder_of_its_own_is_refused(
    on_two_hosts, tmp_path, monkeypatch
):
    def read(index):
        return RunFolder(tmp_path / str(index)).read_json("a.json")

    for name, text in (("0", "2"), ("1", "1")):  # The second host's view has an earlier epoch.
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.json").write_text(text)
    threading.Timer(0.3, (tmp_path / "1/a.json").write_text, ["2"]).start()
    assert on_two_hosts(read) == [2, 2]
    monkeypatch.setattr(run_folder, "_PATIENCE", 0.1)
    with pytest.raises(OSError, match="Not every host can see"):
        on_two_hosts(lambda index: RunFolder(tmp_path / str(index)).__enter__())
