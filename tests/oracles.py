"""Other people's implementations, loaded with our weights."""

import importlib
import os
import re
import sys
from unittest.mock import patch

import torch

os.environ.setdefault("RWKV_CUDA_ON", "0")


def rwkv_package_logits(path, version, tokens):
    return rwkv_package(path, version).forward(tokens, None, full_output=True)[0]


def rwkv_package(path, version):
    """The `rwkv` package picks its version when it is imported."""
    with patch.dict(os.environ, RWKV_V7_ON=str(int(version == 7)), RWKV_JIT_ON="0"):
        sys.modules.pop("rwkv.model", None)
        package = importlib.import_module("rwkv.model")
        return package.RWKV(str(path).removesuffix(".pth"), "cpu fp32")


def transformers_v4(rwkv):
    """The model, and for each of our names its tensor there and whether that is transposed."""
    from transformers import RwkvConfig, RwkvForCausalLM

    shape = rwkv.architecture
    config = RwkvConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        intermediate_size=shape.ffn_width,
        rescale_every=0,
        tie_word_embeddings=False,
    )
    renames = {
        r"^(?!head)": "rwkv.",
        r"emb\.": "embeddings.",
        "ln0": "pre_ln",
        r"\.att\.": ".attention.",
        "ffn": "feed_forward",
        "mix_k": "mix_key",
        "mix_v": "mix_value",
        "mix_r": "mix_receptance",
    }
    return _filled(RwkvForCausalLM(config), rwkv, renames)


def rwkv7_hf(rwkv):
    from rwkv7_hf import RWKV7Config, RWKV7ForCausalLM

    shape = rwkv.architecture
    config = RWKV7Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        head_dim=shape.head_size,
        intermediate_size=shape.ffn_width,
        decay_low_rank_dim=shape.ranks["w"],
        a_low_rank_dim=shape.ranks["a"],
        v_low_rank_dim=shape.ranks["v"],
        gate_low_rank_dim=shape.ranks["g"],
    )
    renames = {
        "^emb": "model.embeddings",
        "^ln_out": "model.norm",
        "^head": "lm_head",
        "^blocks": "model.layers",
        "ln0": "pre_norm",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        "ln_x": "g_norm",
        r"att\.([rkvo])(eceptance|ey|alue|utput)": r"att.\1_proj",
        r"att\.([wavg])1": r"att.\1_lora.lora.0.weight",
        r"att\.([wavg])2": r"att.\1_lora.lora.2.weight",
        r"att\.([wav])0": r"att.\1_lora.lora.2.bias",
        r"\.att\.": ".attn.",
    }
    return _filled(RWKV7ForCausalLM(config), rwkv, renames)


def rwkvtune(rwkv):
    from rwkvtune.models.rwkv7.config import SimpleTrainConfig
    from rwkvtune.models.rwkv7.model import RWKV7Model

    shape = rwkv.architecture
    config = SimpleTrainConfig(
        n_layer=shape.layers,
        n_embd=shape.width,
        vocab_size=shape.vocab_size,
        dim_att_lora=shape.ranks["w"],
        dim_mv_lora=shape.ranks["v"],
        dim_gate_lora=shape.ranks["g"],
    )
    theirs = RWKV7Model(config)
    theirs.load_state_dict(rwkv.state_dict())
    return theirs


def _filled(theirs, ours, renames):
    parameters, targets = dict(theirs.named_parameters()), {}
    for name, value in ours.state_dict().items():
        renamed = name
        for pattern, replacement in renames.items():
            renamed = re.sub(pattern, replacement, renamed)
        transposed = bool(re.search(r"\.[wavg][12]$", name))
        target = parameters.pop(renamed)
        with torch.no_grad():
            target.copy_((value.T if transposed else value).reshape(target.shape))
        targets[name] = (target, transposed)
    assert not parameters
    return theirs, targets


def rwkv_package_greedy(package, prompt, count):
    """Token by token, from its own state."""
    logits, state = package.forward(list(prompt), None)
    tokens = []
    for _ in range(count):
        tokens.append(int(logits.argmax()))
        logits, state = package.forward(tokens[-1:], state)
    return tokens
