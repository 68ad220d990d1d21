import pytest
import torch
import transformers
from rwkv7_hf import RWKV7ForCausalLM
from safetensors.torch import save_file

from rwkv_rlhf import RWKV
from rwkv_rlhf.cli import main
from tests import oracles
from tests.helpers import saved, tiny_rwkv
from tests.models.test_loading import assert_loads_as
from tests.models.test_model import REAL

TOKENS = torch.arange(1, 30)[None] * 5
LOADERS = {"transformers": transformers.RwkvForCausalLM, "fla": RWKV7ForCausalLM}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head_size", [8, 64])
def test_sharded_bf16_in_the_layout_of_fla_keeps_its_epsilon(tmp_path, head_size):
    theirs = oracles.rwkv7_hf(tiny_rwkv(width=64, head_size=head_size))[0].bfloat16()
    theirs.save_pretrained(tmp_path / "fla", max_shard_size="100KB")
    RWKV.from_pretrained(tmp_path / "fla").save_pretrained(tmp_path / "ours")
    for folder in ("fla", "ours"):
        close(RWKV.from_pretrained(tmp_path / folder)(TOKENS), theirs.float()(TOKENS).logits)


@pytest.mark.parametrize("version", [5, 6, 7])
def test_the_layouts_of_remote_code(tmp_path, version):
    rwkv, weights = tiny_rwkv(version), {}
    hub = {
        "emb.": "embeddings.",
        "ln0": "pre_ln",
        ".att.": ".attention.",
        ".ffn.": ".feed_forward.",
    }
    hub |= {f"mix_{x[0]}": f"mix_{x}" for x in ("key", "value", "receptance", "gate")}
    for name, x in rwkv.state_dict().items():
        for old, new in hub.items() if version < 7 else ():
            name = name.replace(old, new)
        prefix = "" if name == "head.weight" else "rwkv7." if version == 7 else "rwkv."
        weights[prefix + name] = x.contiguous()
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(f'{{"model_type": "rwkv{version}", "auto_map": {{}}}}')
    assert_loads_as(tmp_path, rwkv)


def exports_alike(source, folder):
    model = RWKV.from_pretrained(source)
    version, expected = model.architecture.version, model(TOKENS)
    main(["export", f"--model={source}", f"--to={folder}/out.pth"])
    close(oracles.rwkv_package_logits(folder / "out.pth", version, TOKENS[0].tolist()), expected[0])
    if layout := {4: "transformers", 7: "fla"}.get(version):
        main(["export", f"--model={source}", f"--to={folder}/out", f"--layout={layout}"])
        theirs, loading = LOADERS[layout].from_pretrained(folder / "out", output_loading_info=True)
        assert not any(loading.values())
        close(theirs(TOKENS).logits, expected)


@pytest.mark.parametrize("version", [4, 5, 6, 7])
def test_each_export_loads_in_its_own_package(tmp_path, version):
    exports_alike(saved(tiny_rwkv(version, width=64, head_size=64), tmp_path / "in.pth"), tmp_path)


@pytest.mark.parametrize("name", REAL)
def test_so_do_those_of_real_checkpoints(fixtures, tmp_path, name):
    exports_alike(fixtures / f"models/tiny-rwkv-{name}.pth", tmp_path)


def test_an_export_that_would_change_the_model_is_refused(tmp_path, error_of):
    command = [
        "export",
        f"--model={saved(tiny_rwkv(), tmp_path / 'in.pth')}",
        f"--to={tmp_path}/out",
    ]
    assert "is for RWKV-4" in error_of(*command, "--layout=transformers")
    assert "epsilon" in error_of(*command, "--layout=fla")
    assert "files that no export wrote" in error_of(*command, "--layout=fla", f"--to={tmp_path}")
