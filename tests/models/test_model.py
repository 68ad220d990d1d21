from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from rwkv_rlhf import RWKV
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Architecture, load_backbone_mmap
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.packing import pack, pack_rows, span
from tests import oracles
from tests.helpers import VERSIONS, noised, random_sequences, saved, tiny_rwkv, tiny_transformer

REAL = [
    "4v0-660K",
    "5v1-730K",
    "5v2-730K",
    "6v0-1m",
    "7v0-834K",
    "4v0-660K-noised",
    "7v0-834K-noised",
]


@pytest.mark.parametrize("name", REAL)
def test_logits_match_real_checkpoints(fixtures, name):
    expected = load_file(fixtures / f"models/tiny-rwkv-{name}.logits.safetensors")
    rwkv = RWKV.from_pretrained(fixtures / f"models/tiny-rwkv-{name}.pth")
    logits = rwkv(expected["tokens"].long()[None])[0]
    torch.testing.assert_close(logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("version", VERSIONS)
def test_logits_match_the_rwkv_package(tmp_path, version):
    rwkv, tokens = tiny_rwkv(version, layers=3, width=128, head_size=64), torch.randint(256, (40,))
    path = saved(rwkv, tmp_path / "model.pth")
    expected = oracles.rwkv_package_logits(path, version, tokens.tolist())
    torch.testing.assert_close(rwkv(tokens[None])[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("version", "oracle"), [(4, oracles.transformers_v4), (7, oracles.rwkv7_hf)]
)
def test_gradients_match_other_implementations(version, oracle):
    rwkv, tokens = (
        tiny_rwkv(version, layers=3, width=128, head_size=64),
        torch.randint(1, 256, (2, 37)),
    )
    theirs, twins = oracle(rwkv)
    for logits in (rwkv(tokens), theirs.train()(tokens, use_cache=False).logits):
        F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]).backward()
    for name, parameter in rwkv.named_parameters():
        clone_sharing_weights, transposed = twins[name]
        expected = (
            clone_sharing_weights.grad.T if transposed else clone_sharing_weights.grad
        ).reshape(parameter.shape)
        scale = expected.abs().max().item()
        assert scale > 0, name
        torch.testing.assert_close(parameter.grad, expected, atol=2e-4 * scale, rtol=0, msg=name)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_carried_state_equals_one_pass(version):
    rwkv, tokens = tiny_rwkv(version), torch.randint(256, (3, 20))
    state, pieces = None, []
    for piece in tokens.split([7, 1, 12], dim=1):
        hidden, state = rwkv.hidden_states(pack_rows(piece), state)
        pieces.append(rwkv.head(hidden).view(3, -1, 256))
    torch.testing.assert_close(torch.cat(pieces, dim=1), rwkv(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("version", VERSIONS)
def test_checkpointing_keeps_gradients_with_a_frozen_embedding(version):
    rwkv, tokens = tiny_rwkv(version), torch.randint(256, (2, 20))
    rwkv.emb.requires_grad_(False)
    trained = [parameter for parameter in rwkv.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(rwkv(tokens).square().mean(), trained)
    rwkv.activation_checkpointing = True
    torch.testing.assert_close(torch.autograd.grad(rwkv(tokens).square().mean(), trained), expected)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(version, dtype):
    rwkv, tokens = tiny_rwkv(version), torch.randint(256, (2, 20))
    expected = rwkv(tokens)
    with torch.autocast("cpu", dtype):
        mixed = rwkv(tokens)
    for logits in (mixed, rwkv.to(dtype)(tokens)):
        assert (logits - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_new_model_starts_with_blocks_that_add_nothing(version):
    rwkv, tokens = RWKV(Architecture.new(300, version)), torch.randint(300, (2, 9))
    assert rwkv.emb.weight.abs().max() <= 1e-4
    direct = rwkv.head(rwkv.ln_out(rwkv.blocks[0].ln0(rwkv.emb(tokens))))
    torch.testing.assert_close(rwkv(tokens), direct)


def test_initial_vectors_match_other_implementations():
    from rwkvtune.models.rwkv7.config import SimpleTrainConfig
    from rwkvtune.models.rwkv7.model import RWKV7Model
    from transformers import RwkvConfig, RwkvForCausalLM

    v7 = RWKV(Architecture.new(64, 7, layers=3)).state_dict()
    theirs = RWKV7Model(SimpleTrainConfig(n_layer=3, n_embd=128, vocab_size=64)).state_dict()
    names = [name for name, x in v7.items() if x.ndim == 3 or name.endswith("r_k")]
    assert len(names) == 38
    torch.testing.assert_close({x: v7[x] for x in names}, {x: theirs[x] for x in names})

    v4 = RWKV(Architecture.new(64, 4, layers=3))
    theirs = RwkvForCausalLM(RwkvConfig(vocab_size=64, hidden_size=128, num_hidden_layers=3))
    bonus = v4.blocks[1].att.time_first[:3] + 1.203973  # less log 0.3
    assert bonus.tolist() == pytest.approx([0, 0.5, -0.5], abs=1e-5)
    for ours, block in zip(v4.blocks, theirs.rwkv.blocks, strict=True):
        for name, other in [
            ("decay",) * 2,
            ("mix_k", "mix_key"),
            ("mix_v", "mix_value"),
        ]:
            expected = getattr(block.attention, f"time_{other}")
            torch.testing.assert_close(getattr(ours.att, f"time_{name}"), expected)


def test_sizes_of_the_smallest_released_model():
    assert Architecture.new(65536, 7, 12, 768).ranks == {"w": 64, "a": 64, "v": 32, "g": 128}


@pytest.mark.parametrize("tokens", [torch.tensor([[256]]), torch.tensor([1]), torch.ones(1, 2)])
def test_bad_tokens_are_named(tokens):
    with pytest.raises(UserError, match=r"[Tt]oken ids"):
        tiny_rwkv()(tokens)


@pytest.mark.parametrize("log_bonus", [False, True])
@pytest.mark.parametrize("revision", [0, 1])
def test_early_rwkv_5_matches_the_rwkv_package(tmp_path, revision, log_bonus):
    shape = replace(Architecture.new(256, 5, 2, 32, 8), revision=revision, log_bonus=log_bonus)
    path, tokens = saved(noised(RWKV(shape)), tmp_path / "model.pth"), torch.randint(256, (20,))
    rwkv = RWKV.from_pretrained(path)
    assert rwkv.architecture == shape
    expected = oracles.rwkv_package_logits(path, 5, tokens.tolist())
    torch.testing.assert_close(rwkv(tokens[None])[0], expected, atol=1e-4, rtol=0)


def test_a_decay_of_zero_has_finite_gradients():
    rwkv = tiny_rwkv(6)
    rwkv.blocks[0].att.time_decay.data[..., ::2] = 200
    rwkv(torch.randint(256, (1, 9))).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in rwkv.parameters())


@pytest.mark.parametrize("kind", [*VERSIONS, "qwen3"])
def test_a_deep_tree_gives_the_log_probabilities_and_gradients_of_separate_rows(tmp_path, kind):
    if kind == "qwen3":
        tiny_transformer(tmp_path)
    model = load_backbone_mmap(tmp_path) if kind == "qwen3" else tiny_rwkv(kind)
    sequences = [np.concatenate([span([0], 0), rest]) for rest in random_sequences(3)]
    batch, separate = pack(sequences), []
    assert len(batch.segments.level_slices()) > 3
    for tokens, kinds in (torch.from_numpy(sequence).T for sequence in sequences):
        log_probs = model(tokens[None])[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        separate.append(log_probs[kinds[1:] == 1])
    results = compute_log_probs(model, batch).log_probs, torch.cat(separate)
    weights, parameters = torch.randn_like(results[0]), list(model.parameters())
    found, expected = ([x, *torch.autograd.grad(x, parameters, weights)] for x in results)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
