import os

import pytest
import torch
from safetensors.torch import save_file

from rwkv_rlhf import RWKV, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.errors import UserError
from tests import oracles
from tests.helpers import VERSIONS, saved, tiny_rwkv


def assert_loads_as(source, rwkv):
    loaded = RWKV.from_pretrained(source)
    assert loaded.architecture == rwkv.architecture
    torch.testing.assert_close(loaded.state_dict(), rwkv.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("version", VERSIONS)
def test_files_and_folders(tmp_path, version):
    rwkv = tiny_rwkv(version, vocab_size=77, layers=3, width=24)
    assert_loads_as(saved(rwkv, tmp_path / "model.pth"), rwkv)
    assert_loads_as(str(tmp_path), rwkv)
    save_file(
        {name: x.contiguous() for name, x in rwkv.state_dict().items()}, tmp_path / "w.safetensors"
    )
    assert_loads_as(tmp_path / "w.safetensors", rwkv)
    with pytest.raises(UserError, match="several models"):
        RWKV.from_pretrained(tmp_path)


def test_a_released_file_is_bf16_with_unused_keys(tmp_path):
    rwkv = tiny_rwkv().bfloat16()
    unused = {f"blocks.0.att.v{i}": rwkv.state_dict()[f"blocks.1.att.v{i}"] for i in range(3)}
    torch.save(rwkv.state_dict() | unused, tmp_path / "model.pth")
    assert_loads_as(tmp_path / "model.pth", rwkv.float())


@pytest.mark.parametrize("shard", ["20KB", "1GB"])
def test_a_folder_that_transformers_wrote(tmp_path, shard):
    rwkv = tiny_rwkv(4)
    oracles.transformers_v4(rwkv)[0].save_pretrained(tmp_path, max_shard_size=shard)
    assert_loads_as(tmp_path, rwkv)


@pytest.mark.parametrize("version", [6, 7])
def test_a_state_file_goes_on_top_of_its_base(tmp_path, version):
    base, tokens = saved(tiny_rwkv(version), tmp_path / "base.pth"), [3, 1, 4, 1, 5]
    states = {
        f"blocks.{layer}.att.time_state": torch.randn(2, 8, 8).bfloat16() for layer in range(2)
    }
    torch.save(states, file := tmp_path / "state.pth")
    if version == 6:  # there the rwkv package finds the states among the weights
        torch.save(torch.load(base) | states, tmp_path / "joined.pth")
        expected = oracles.rwkv_package_logits(tmp_path / "joined.pth", 6, tokens)
    else:
        main(["export", f"--model={base}", f"--to={tmp_path}/plain.pth"])
        theirs = oracles.rwkv_package(tmp_path / "plain.pth", 7)
        state = theirs.generate_zero_state()
        state[1::3] = [tensor.float() for tensor in states.values()]
        expected = theirs.forward(tokens, state, full_output=True)[0]

    main(["export", f"--model={base}", f"--state={file}", f"--to={tmp_path}/out.pth"])
    options = {
        "model.base": base,
        "model.state": file,
        "trainer.max_steps": 0,
        "output_dir": tmp_path / "run",
    }
    run = train("sft", options=options | {"data.cache_dir": tmp_path}, train_data=[{"text": "a"}])
    for model in (
        RWKV.from_pretrained(base, state=file),
        *map(RWKV.from_pretrained, (tmp_path / "out.pth", run.final)),
    ):
        torch.testing.assert_close(model(torch.tensor([tokens]))[0], expected, atol=1e-4, rtol=0)

    with pytest.raises(UserError, match=r"only a tuned state.*--model\.state"):
        RWKV.from_pretrained(file)
    with pytest.raises(UserError, match=r"is not a state for .*missing keys: blocks\.2"):
        RWKV.from_pretrained(saved(tiny_rwkv(version, layers=3), tmp_path / "deep.pth"), state=file)


def test_code_in_a_checkpoint_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"emb.weight": Payload()}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="could run code"):
        RWKV.from_pretrained(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.att.k_k": None}, r"missing keys: blocks\.1\.att\.k_k"),
        ({"emb.weight": None}, r"emb\.weight is missing"),
        ({"blocks.0.extra": torch.ones(1)}, r"unknown keys: blocks\.0\.extra"),
        ({"ln_out.bias": torch.ones(3)}, r"ln_out\.bias is \[3\] and should be \[16\]"),
        ({"ln_out.bias": torch.ones(16).char()}, "not floating point"),
        ({"blocks.0.qkv.qq.weight": torch.ones(1)}, "RWKV-7b"),
        ({"blocks.0.ffn.s_emb.weight": torch.ones(1)}, "RWKV-7a"),
        ({"blocks.0.ffn.enn.weight": torch.ones(1)}, "RWKV-8"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, message):
    weights = tiny_rwkv().state_dict() | change
    torch.save({name: x for name, x in weights.items() if x is not None}, tmp_path / "model.pth")
    with pytest.raises(UserError, match=message):
        RWKV.from_pretrained(tmp_path / "model.pth")


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("kept", [0, 5, 200, -100])
def test_a_cut_off_file_is_named(tmp_path, suffix, kept):
    path = tmp_path / f"model{suffix}"
    weights = {name: x.contiguous() for name, x in tiny_rwkv().state_dict().items()}
    (torch.save if suffix == ".pth" else save_file)(weights, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match="cut off"):
        RWKV.from_pretrained(path)


def test_the_tokenizer_must_be_known_and_fit(tmp_path):
    path = saved(tiny_rwkv(vocab_size=300), tmp_path / "model.pth")
    with pytest.raises(UserError, match=r"model\.tokenizer"):
        _ = RWKV.from_pretrained(path).chat_format
    with pytest.raises(UserError, match="65,530 tokens, and the model only 300"):
        RWKV.from_pretrained(path, tokenizer="world")
    assert RWKV.from_pretrained(path, tokenizer="bytes").chat_format.tokenizer.encode("a") == [97]
