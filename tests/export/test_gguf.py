"""Against llama.cpp itself, whose programs must be on the PATH."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx2
import numpy as np
import pytest
import torch

from rwkv_rlhf import RWKV, Policy
from rwkv_rlhf.cli import main
from rwkv_rlhf.text import WorldTokenizer, as_prompt
from rwkv_rlhf.text.message_formats import with_tools
from tests.export.test_exported_tokenizer import CHATS, TEXT
from tests.helpers import run, saved, tiny_rwkv
from tests.images.helpers import with_vision
from tests.serve.helpers import wait_until


@pytest.fixture
def llama_cpp():
    if not shutil.which("llama-server") and not os.environ.get("RWKV_RLHF_REQUIRE_LLAMA_CPP"):
        pytest.skip("needs llama.cpp")


def exported(source, folder, *flags):
    main(["export", f"--model={source}", f"--to={folder}/m.gguf", "--layout=gguf", *flags])
    return folder / "m.gguf"


def logit_gap(source, folder, dtype):
    command = ["llama-debug", "-m", exported(source, folder, f"--dtype={dtype}"), "-t", "1"]
    command += ["-p", "<|endoftext|>Hi <s>there\\ 猫", "--no-escape", "--save-logits"]
    subprocess.run([*command, "--logits-output-dir", folder], check=True, capture_output=True)
    model = RWKV.from_pretrained(source)
    tokens = [0, *model.chat_format.tokenizer.encode("Hi <s>there\\ 猫")]
    assert np.fromfile(folder / "llamacpp-m-tokens.bin", np.int32).tolist() == tokens
    theirs = torch.from_numpy(np.fromfile(folder / "llamacpp-m.bin", np.float32))
    return (model(torch.tensor([tokens]))[0, -1] - theirs).abs().max()


@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("float16", 0.01), ("q8_0", 0.2)])
def test_llama_cpp_gives_our_logits(llama_cpp, fixtures, tmp_path, dtype, most):
    assert logit_gap(fixtures / "models/tiny-rwkv-7v0-834K-noised.pth", tmp_path, dtype) < most


@pytest.mark.parametrize(("version", "layers", "head_size"), [(7, 1, 64), (7, 3, 128), (6, 2, 64)])
def test_also_where_every_weight_matters(llama_cpp, tmp_path, version, layers, head_size):
    source = saved(tiny_rwkv(version, 256, layers, 128, head_size), tmp_path / "in.pth")
    assert logit_gap(source, tmp_path, "float32") < 1e-4


@contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        assert server.poll() is None
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}/health").status_code == 200

    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", f"{port}"]
    with subprocess.Popen([*command, "-c", "2048", "-t", "1", "-np", "1"]) as server:
        try:
            wait_until(is_up)
            yield (
                lambda route, **body: (
                    httpx2.post(f"http://127.0.0.1:{port}/{route}", json=body, timeout=60)
                    .raise_for_status()
                    .json()
                )
            )
        finally:
            server.kill()


@pytest.mark.parametrize(("template", "stop"), [("chat", "\n\nUser:"), ("bot", "✿")])
def test_its_server_tokenises_renders_and_answers_as_we_do(llama_cpp, tmp_path, template, stop):
    model = tiny_rwkv(vocab_size=65536, width=64, head_size=64)
    model.use_tokenizer(WorldTokenizer())
    model.add_tokens(["<tool>"])
    model.chat_format = chat_format = replace(model.chat_format, template=template, version=2)
    with torch.no_grad():  # the server fails on a reply that is not UTF-8
        model.head.weight[:30_000] = 0
    model.save_pretrained(tmp_path / "model")
    with llama_server(exported(tmp_path / "model", tmp_path)) as post:
        text = TEXT + "<tool>"
        assert post("tokenize", content=text)["tokens"] == chat_format.tokenizer.encode(text)
        for messages, tools in CHATS:
            prompt = post("apply-template", messages=messages, **{"tools": tools} if tools else {})
            expected = chat_format.encode_prompt(with_tools(as_prompt(messages), tools), True)
            assert prompt["prompt"] == "<|endoftext|>" + chat_format.tokenizer.decode(expected)
            assert post("tokenize", content=prompt["prompt"])["tokens"] == expected
        answer = post("v1/chat/completions", messages=CHATS[0][0], temperature=0, max_tokens=16)
        marked = post("completion", prompt="a", n_predict=2, logit_bias=[[10060, 100]])
        assert marked["stop_type"] == ("eos" if template == "bot" else "limit")
    policy = Policy.from_pretrained(tmp_path / "model")
    ((reply,),) = policy.generate([CHATS[0][0]], temperature=0, max_new_tokens=16)
    assert answer["choices"][0]["message"]["content"].strip() == reply.text != ""
    modelfile = (tmp_path / "m.Modelfile").read_text()
    assert 'TEMPLATE """<|endoftext|>' in modelfile and f'stop """{stop}"""' in modelfile


def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, error_of):
    tuned = tiny_rwkv(width=64, head_size=64).state_dict()
    tuned |= {f"blocks.{layer}.att.time_state": torch.ones(1, 64, 64) for layer in range(2)}
    for weights, message in [
        (tiny_rwkv(5).state_dict(), "RWKV-6 and 7"),
        (tiny_rwkv(7, head_size=16).state_dict(), "heads of 64 or 128"),
        (tuned, "tuned state"),
    ]:
        torch.save(weights, source := tmp_path / "in.pth")
        assert message in error_of(
            "export", f"--model={source}", f"--to={tmp_path}/m.gguf", "--layout=gguf"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["in.pth"]


def test_it_says_what_is_lost_and_replaces_only_its_own(sft, tmp_path, capsys, error_of):
    with_vision(tiny_rwkv(width=64, head_size=64)).save_pretrained(tmp_path / "base")
    run("sft", sft | {"model.base": tmp_path / "base", "optim.lr": 1e-7, "trainer.max_steps": 2})
    final = sft["output_dir"] / "final"
    exported(final, tmp_path)
    exported(final, tmp_path, "--dtype=q8_0", "--overwrite")
    said = " ".join(capsys.readouterr().err.split())
    assert "reads no images" in said and "Warning: only 0%" in said and "ollama create m" in said
    command = [
        "export",
        f"--model={final}",
        f"--to={tmp_path}/m.gguf",
        "--layout=gguf",
        "--overwrite",
    ]
    for name in ("m.Modelfile", "m.gguf"):
        (tmp_path / name).write_bytes(b"GGUF of mine")
        assert name in error_of(*command)
