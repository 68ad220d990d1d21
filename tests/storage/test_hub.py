"""Models load from a hub that serves files by name, and need not be able to list a repository."""

import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
import yaml

from rwkv_rlhf import RWKV
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage import hub
from rwkv_rlhf.storage.locate import locate
from tests import oracles
from tests.helpers import ROOT, saved, tiny_rwkv


class Mirror(BaseHTTPRequestHandler):
    """Serves OWNER/REPO/REVISION/FILE under the server's root, and answers 404 to all else."""

    def do_HEAD(self):
        if self.server.lists and self.path.startswith("/api/models/"):
            return self.listing()
        repo, _, rest = self.path.lstrip("/").partition("/resolve/")
        file = self.server.root / repo / rest
        self.server.asked.append(rest)
        if file.name in self.server.broken:
            self.close_connection = True
            return b""
        body = file.read_bytes() if rest and file.is_file() else b""
        commit = hashlib.sha1(f"{rest.split('/')[0]}{self.server.commits}".encode()).hexdigest()
        self.send_response(200 if body else 404)
        if self.server.lists and not body:  # as the hub itself answers
            self.send_header("X-Repo-Commit", commit)
            self.send_header("X-Error-Code", "EntryNotFound")
        if body:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def listing(self):
        folder = self.server.root / self.path[12:].partition("?")[0].replace("/tree/", "/")
        files = [{"type": "file", "path": x.name, "size": 1, "oid": "0"} for x in folder.iterdir()]
        body = json.dumps(files).encode()
        self.send_response(200)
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
    server.lists, server.commits = False, 1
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


def test_a_deleted_file_of_our_configs_is_answered_with_the_newest_of_its_size(mirror, error_of):
    (folder := mirror.root / "BlinkDL/rwkv7-g1/main").mkdir(parents=True)
    newest = {size: f"rwkv7-g1m-{size}-20270301-ctx65536.pth" for size in ("0.1b", "2.9b", "13.3b")}
    others = ["README.md", "rwkv7-g1n-3.3b-20270401-ctx65536.pth"]
    for size in newest:  # one that is older, one that is RWKV-7a, and one that is not weights
        others += [f"rwkv7-g1z-{size}-20261031-ctx8192.pth", f"rwkv7a-g1n-{size}-20270401.pth"]
        others += [f"rwkv7-g1n-{size}-20270401-ctx65536.gguf"]
    for name in [*newest.values(), *others]:
        (folder / name).write_text("weights")
    configs = (yaml.safe_load(file.read_text()) for file in ROOT.glob("configs/*.yaml"))
    bases = {str(config.get("model", {}).get("base")) for config in configs}
    named = {base.split("-")[3]: base for base in bases if base.startswith("BlinkDL/")}
    assert named.keys() == newest.keys()

    assert "look there for a newer 2.9b" in error_of("chat", f"--model={named['2.9b']}")
    mirror.lists = True
    for size, base in named.items():
        offered = error_of("chat", f"--model={base}").split()[-1]
        assert offered == f"BlinkDL/rwkv7-g1/{newest[size]}"
        assert locate(offered).read_text() == "weights"
    with pytest.raises(UserError, match="It has: rwkv7"):
        locate("BlinkDL/rwkv7-g1/rwkv7-g1k-7.2b-20260930-ctx25600.pth")


def test_a_file_that_was_downloaded_outlives_its_deletion(mirror, capsys):
    file = saved(rwkv := tiny_rwkv(), folder_on(mirror, "shelf/main") / "old.pth")
    locate("owner/shelf/old.pth")
    file.unlink()
    mirror.lists, mirror.commits = True, 2
    hub.download.cache_clear()
    assert_loads_as("owner/shelf/old.pth", rwkv)
    assert "the cached copy is used" in capsys.readouterr().err


def test_a_missing_file_on_the_real_hub_lists_those_that_are_there(monkeypatch):
    if not os.environ.get("RWKV_RLHF_DOWNLOAD"):
        pytest.skip("RWKV_RLHF_DOWNLOAD does not allow asking the hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(
        UserError, match=r"has no modell\.safetensors\. It has: model\.safetensors, "
    ):
        locate("HuggingFaceTB/SmolLM2-135M-Instruct@main/modell.safetensors")
