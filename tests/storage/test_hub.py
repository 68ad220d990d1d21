"""Models load from a hub that serves files by name and cannot list a repository."""

import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch

from rwkv_rlhf import RWKV
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage import hub
from rwkv_rlhf.storage.locate import locate
from tests import oracles
from tests.helpers import saved, tiny_rwkv


class Mirror(BaseHTTPRequestHandler):
    """Serves OWNER/REPO/REVISION/FILE under the server's root, and answers 404 to all else."""

    def do_HEAD(self):
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        file = self.server.root / repo / rest
        self.server.asked.append(rest)
        if file.name in self.server.broken:
            self.close_connection = True
            return b""
        body = file.read_bytes() if rest and file.is_file() else b""
        self.send_response(200 if body else 404)
        if body:
            self.send_header("X-Repo-Commit", hashlib.sha1(rest.split("/")[0].encode()).hexdigest())
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.root, server.asked, server.broken = tmp_path / "served", [], set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    hub.download.cache_clear()
    yield server
    hub.download.cache_clear()
    server.shutdown()
    server.server_close()


def folder_on(mirror, name):
    (folder := mirror.root / "owner" / name).mkdir(parents=True)
    return folder


def assert_loads_as(source, rwkv):
    loaded = RWKV.from_pretrained(source).state_dict()
    torch.testing.assert_close(loaded, rwkv.state_dict(), atol=0, rtol=0)


def test_a_file_by_its_name_and_revision(mirror):
    newer, older = tiny_rwkv(4), tiny_rwkv(7)
    saved(newer, folder_on(mirror, "shelf/main") / "rwkv-0.1b.pth")
    saved(older, folder_on(mirror, "shelf/v1") / "rwkv-0.1b.pth")
    assert_loads_as("owner/shelf/rwkv-0.1b.pth", newer)
    assert_loads_as("owner/shelf:rwkv-0.1b.pth", newer)
    assert_loads_as("owner/shelf@v1/rwkv-0.1b.pth", older)
    with pytest.raises(UserError, match=r"does not exist.*hub.*has no other\.pth"):
        locate("owner/shelf/other.pth")


@pytest.mark.parametrize("shard", ["20KB", "1GB"])
def test_a_folder_brings_one_copy_of_the_weights(mirror, shard):
    rwkv, folder = tiny_rwkv(4), folder_on(mirror, "model/main")
    oracles.transformers_v4(rwkv)[0].save_pretrained(folder, max_shard_size=shard)
    wanted = {file.name for file in folder.iterdir()}
    saved(rwkv, folder / "pytorch_model.bin")
    assert_loads_as("owner/model", rwkv)
    assert {file.name for file in locate("owner/model").iterdir()} == wanted
    assert mirror.asked.count("main/tokenizer.json") == 1


def test_remote_code_comes_with_what_it_imports(mirror):
    folder = folder_on(mirror, "model/main")
    saved(tiny_rwkv(4), folder / "pytorch_model.bin")
    classes = {"AutoModel": "modeling.Net", "AutoConfig": "other/repo--settings.Settings"}
    (folder / "config.json").write_text(json.dumps({"auto_map": classes}))
    (folder / "modeling.py").write_text("from .layers import Block\n")
    (folder / "layers.py").write_text("from .modeling import Net\n")
    (folder / "unrelated.py").write_text("pass\n")
    assert {file.stem for file in locate("owner/model").glob("*.py")} == {"modeling", "layers"}


def test_what_is_absent_is_told_from_a_failed_connection(mirror):
    (folder_on(mirror, "shelf/main") / "config.json").write_text("{}")
    with pytest.raises(UserError, match=r"no standard file\. Name one: owner/shelf/FILE"):
        locate("owner/shelf")
    with pytest.raises(UserError, match=r"does not exist.*hub.*or does not exist"):
        locate("owner/absent")

    folder = folder_on(mirror, "model/main")
    saved(tiny_rwkv(4), folder / "pytorch_model.bin")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    mirror.broken = {"chat_template.jinja"}  # a model without it would reply differently
    with pytest.raises(UserError, match="the connection failed"):
        locate("owner/model")
    mirror.broken = set()
    assert (locate("owner/model") / "chat_template.jinja").is_file()


def test_the_cache_serves_when_the_hub_is_offline(mirror, monkeypatch):
    saved(rwkv := tiny_rwkv(4), folder_on(mirror, "model/main") / "pytorch_model.bin")
    locate("owner/model")
    hub.download.cache_clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_loads_as("owner/model", rwkv)
    with pytest.raises(UserError, match="the connection failed"):
        locate("owner/other")


def test_a_missing_file_on_the_real_hub_lists_those_that_are_there(monkeypatch):
    if not os.environ.get("RWKV_RLHF_DOWNLOAD"):
        pytest.skip("RWKV_RLHF_DOWNLOAD does not allow asking the hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(
        UserError, match=r"has no modell\.safetensors\. It has: model\.safetensors, "
    ):
        locate("HuggingFaceTB/SmolLM2-135M-Instruct@main/modell.safetensors")
