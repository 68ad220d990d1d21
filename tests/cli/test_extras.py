import sys
import tomllib

import pytest

from tests.helpers import ROOT, flags, saved, tiny_rwkv

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize(
    ("extra", "module", "command", "options"),
    [
        ("hf", "peft", "sft", {"adapter.kind": "lora"}),
        ("vision", "transformers", "sft", {"model.vision": "."}),
        ("math", "math_verify", "grpo", {"reward.function": "math"}),
        ("serve", "fastapi", "serve", {}),
        ("gguf", "gguf", "export", {"to": "m.gguf", "layout": "gguf"}),
    ],
)
def test_a_missing_extra_is_named_with_its_command(
    extra, module, command, options, tmp_path, monkeypatch, error_of
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    model = saved(tiny_rwkv(width=64, head_size=64), tmp_path / "m.pth")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "1"}')
    training = {"model.base": model, "data.train": "rows.jsonl", "data.val_fraction": 0}
    common = (
        training | {"data.cache_dir": "cache"} if command in ("sft", "grpo") else {"model": model}
    )
    assert f'pip install "rwkv_rlhf[{extra}]"' in error_of(command, *flags(common | options))
    assert any(entry.startswith(module.replace("_", "-")) for entry in EXTRAS[extra])
