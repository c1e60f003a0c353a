"""Downloads, against a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import json
import sys
import threading
import time

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from keras_vit import ViT
from tests.helpers import ROOT, close

pytestmark = pytest.mark.any_backend

FILES = ROOT / "tests/checkpoints/files"
CONFIG, WEIGHTS = (
    (FILES / "timm_vit" / n).read_bytes() for n in ("config.json", "model.safetensors")
)
REQUEST = {
    "title": "Adding `safetensors` variant of this model",
    "num": 3,
    "author": {"name": "SFconvertbot"},
    "status": "open",
    "repo": {"name": "old/vit", "type": "model"},
    "isPullRequest": True,
    "createdAt": "2024-01-01T00:00:00.000Z",
}
REQUESTS = json.dumps({"count": 1, "start": 0, "discussions": [REQUEST]}).encode()
INDEX = json.dumps({"weight_map": {"head.weight": "1.bin"}}).encode()
ADAPTER = json.dumps({"peft_type": "LORA", "base_model_name_or_path": "new/vit"}).encode()
HEAD = {"head.weight": np.zeros((2, 32), "float32"), "head.bias": np.float32([3, 4])}
PAGES = {
    "/mirror/vit/resolve/main/config.json": CONFIG,
    "/mirror/vit/resolve/main/model.safetensors": WEIGHTS,
    "/lora/vit/resolve/main/adapter_config.json": ADAPTER,
    "/lora/vit/resolve/main/adapter_model.safetensors": safetensors.numpy.save(HEAD),
    f"/new/vit/resolve/{'a' * 40}/config.json": CONFIG,
    f"/new/vit/resolve/{'a' * 40}/model.safetensors": WEIGHTS,
    "/new/vit/resolve/main/config.json": CONFIG,
    "/new/vit/resolve/main/model.safetensors": WEIGHTS,
    "/old/vit/resolve/main/config.json": CONFIG,
    "/old/vit/resolve/main/pytorch_model.bin": b"a pickle",
    "/old/vit/resolve/refs%2Fpr%2F3/model.safetensors": WEIGHTS,
    "/api/models/old/vit/discussions": REQUESTS,
    "/old/vit/resolve/refs%2Fpr%2F3/pytorch_model.bin": b"a pickle",
    "/old/vit/resolve/v2/config.json": CONFIG,
    "/old/vit/resolve/v2/pytorch_model.bin": b"a later pickle",
    "/shards/vit/resolve/main/config.json": CONFIG,
    "/shards/vit/resolve/main/pytorch_model.bin.index.json": INDEX,
    "/shards/vit/resolve/main/1.bin": b"a later pickle",
    "/shards/vit/resolve/refs%2Fpr%2F3/pytorch_model.bin.index.json": INDEX,
    "/shards/vit/resolve/refs%2Fpr%2F3/1.bin": b"a pickle",
    "/shards/vit/resolve/refs%2Fpr%2F3/model.safetensors": WEIGHTS,
    "/api/models/shards/vit/discussions": REQUESTS,
    "/pickle/vit/resolve/main/config.json": CONFIG,
    "/pickle/vit/resolve/main/pytorch_model.bin": b"a pickle",
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        body = PAGES.get(path, b"")
        self.server.asked.append((path, self.headers["User-Agent"]))
        self.send_response(403 if "forbidden" in path else 200 if body else 404)
        if "forbidden" in path:
            self.send_header("X-Error-Message", "Your organisation requires single sign-on")
        elif not body and "mirror" not in path:
            self.send_header(
                "X-Error-Code", "RepoNotFound" if "absent" in path else "EntryNotFound"
            )
        self.send_header("X-Repo-Commit", ("b" if "refs" in path else "a") * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, address = [], f"http://127.0.0.1:{server.server_port}"
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        yield server
        server.shutdown()


@pytest.mark.parametrize("repository", ["new/vit", "old/vit"], ids=["safetensors", "converted"])
def test_a_download_is_reused_offline(repository, hub, monkeypatch):
    expected = np.load(FILES / "timm_vit.expected.npz")
    for offline in (False, False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        close(ViT.from_preset(f"hf://{repository}")(expected["images"]), expected["logits"], 1e-4)
    assert sum(path.endswith((".safetensors", ".bin")) for path in hub.fetched) == 1


@pytest.mark.parametrize(
    "name", ["new/vit", f"new/vit@{'a' * 40}", "old/vit", "lora/vit", "mirror/vit"]
)
def test_a_download_opens_without_retries_when_the_hub_is_gone(name, hub, monkeypatch):
    expected = ViT.from_preset(f"hf://{name}").get_weights()[-1]
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("The client waited to try again"))
    close(ViT.from_preset(f"hf://{name}").get_weights()[-1], expected, 0)


def test_an_adapters_base_is_downloaded(hub):
    close(ViT.from_preset("hf://lora/vit").get_weights()[-1], HEAD["head.bias"])


def test_telemetry_is_off_even_if_the_client_was_imported_first(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delitem(sys.modules, "keras_vit.checkpoints.hub", raising=False)
    ViT.from_preset("hf://new/vit", load_weights=False)
    assert all(path.startswith("/new/") and "torch" not in agent for path, agent in hub.asked)


def test_failures_name_their_cause(hub, monkeypatch):
    with pytest.raises(OSError, match="403: Your organisation requires single sign-on.*token"):
        ViT.from_preset("hf://forbidden/vit")
    with pytest.raises(OSError, match="download config.json from hf://absent/vit.*no such repo"):
        ViT.from_preset("hf://absent/vit")
    with pytest.warns(match="list of converted"), pytest.raises(ValueError, match="as a pickle"):
        ViT.from_preset("hf://pickle/vit")
    for address in ("hf://shards/vit", "hf://old/vit@v2"):  # The conversion is of other weights.
        with pytest.raises(ValueError, match="only as a pickle"):
            ViT.from_preset(address)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="google/vit-base-patch16-224.*HF_HUB_OFFLINE"):
        ViT.from_preset("vit_b16")


def test_an_address_may_end_in_a_slash(hub):
    assert ViT.from_preset("hf://new/vit/").config.source == "hf://new/vit"


def test_a_mistake_is_caught_before_the_download(hub):
    with pytest.raises(TypeError, match="Did you mean 'image_size'"):
        ViT.from_preset("vit_l16", img_size=384)
    with pytest.raises(ValueError, match="not divisible"):
        ViT.from_preset("vit_l16", image_size=100)
    assert not hub.fetched
