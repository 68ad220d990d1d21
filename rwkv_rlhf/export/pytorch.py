"""Writes a language model in another tool's layout, and checks it by reading it back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.export.gguf import is_exported_gguf
from rwkv_rlhf.export.hf_tokenizer import hf_tokenizer_files
from rwkv_rlhf.models.probe import computing_in_fp32, probe_logits, thin_out
from rwkv_rlhf.models.rwkv.model import RWKV
from rwkv_rlhf.models.rwkv.weight_names import Layout, to_layout
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.model_folder import chat_format_files
from rwkv_rlhf.storage.ownership import find_foreign_files, write_manifest
from rwkv_rlhf.storage.weights import read_about, save_pth, write_weights

_VERSIONS = {"transformers": 4, "fla": 7}


def state_file(model: RWKV, target: Path) -> Path | None:
    """Returns the path of the separate file for a model's tuned state, or None if it has none.

    BlinkDL's tools load a tuned state from its own file.
    """
    return target.with_stem(f"{target.stem}-state") if model.architecture.tuned_state else None


def foreign_files_at(target: Path) -> list[Path]:
    """Returns the files that exporting to `target` would destroy, other than an earlier export."""
    is_ours = is_exported_gguf(target) or read_about(target).get("exported_as") == target.name
    return [] if is_ours else find_foreign_files(target)


def surviving_fraction(
    model: RWKV, starting_logits: Sequence[float], dtype: torch.dtype, exported: RWKV | None = None
) -> float:
    """Returns the fraction of fine-tuning's effect on the logits that survives rounding to `dtype`.

    It is max(0, 1 - |rounded - trained| / |trained - starting|), for logits on a fixed probe input.
    `starting_logits` are from before the last run. Pass `exported`, an already rounded model, for a
    format that rounds in its own way.
    """
    with computing_in_fp32(model):
        trained = thin_out(probe_logits(model))
    with computing_in_fp32(exported or model, dtype):
        rounded = thin_out(probe_logits(exported or model))
    error, change = (rounded - trained).norm(), (trained - torch.tensor(starting_logits)).norm()
    return max(1 - float(error / change), 0) if error else 1.0


def export(model: RWKV, target: Path, layout: Layout, dtype: torch.dtype) -> None:
    """Writes the model in BlinkDL's, transformers' or fla's layout, and verifies it by
    reloading."""
    _check_fits(model, layout)
    weights = {
        name: tensor.to(dtype, copy=True).contiguous()
        for name, tensor in model.state_dict().items()
    }
    if lost := next(
        (name for name, tensor in weights.items() if not tensor.isfinite().all()), None
    ):
        raise UserError(f"{lost} is not finite in {dtype}, so nothing was exported.")
    with atomic.writing(target) as staged:
        if layout == "blinkdl":
            about = {"exported_as": target.name}
            if model.has_tokenizer and model.chat_format.template:
                about |= model.chat_format.as_stored()
            save_pth(staged, weights | model.unread_weights(dtype), about)
        else:
            staged.mkdir()
            write_weights(staged / "model.safetensors", to_layout(weights, layout))
            atomic.write_json(staged / "config.json", _config(model, dtype))
            for name, data in _tokenizer_files(model).items():
                (staged / name).write_bytes(data)
            write_manifest(staged)
        stored = RWKV.load_mmap(staged).state_dict()
        if not all(torch.equal(stored[name], tensor) for name, tensor in weights.items()):
            raise OSError(f"{target} did not read back as it was written.")
    if states := state_file(model, target):
        with atomic.writing(states) as staged:
            tuned = {name: tensor for name, tensor in weights.items() if "time_state" in name}
            save_pth(staged, tuned, {"exported_as": states.name})


def _tokenizer_files(model: RWKV) -> dict[str, bytes]:
    if not model.has_tokenizer:
        return {}
    return chat_format_files(model.chat_format) | hf_tokenizer_files(model.chat_format)


def _check_fits(model: RWKV, layout: Layout) -> None:
    shape = model.architecture
    if _VERSIONS.get(layout, shape.version) != shape.version:
        raise UserError(
            f"The layout of {layout} is for RWKV-{_VERSIONS[layout]}, and this is {shape}."
        )
    if shape.tuned_state and layout != "blinkdl":
        raise UserError(f"The layout of {layout} has no place for a tuned state. Export a .pth.")
    eps = (shape.head_size or 64) / 1e5 if layout == "fla" else 64e-5
    if shape.head_norm_eps != eps:
        raise UserError(
            f"With heads of {shape.head_size}, {layout} normalises with an epsilon of {eps:g} and "
            f"this model with {shape.head_norm_eps:g}, so its outputs would change."
        )


def _config(model: RWKV, dtype: torch.dtype) -> dict[str, Any]:
    shape, end = (
        model.architecture,
        model.chat_format.tokenizer.eos_token_id if model.has_tokenizer else 0,
    )
    config = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "intermediate_size": shape.ffn_width,
        "tie_word_embeddings": False,
        "bos_token_id": end,
        "eos_token_id": end,
        "dtype": str(dtype).removeprefix("torch."),
        **(model.chat_format.as_stored() if model.has_tokenizer else {}),
    }
    if model.has_tokenizer and (tokenizer := model.chat_format.tokenizer).pieces():
        config |= {"tokenizer": tokenizer.name, "special_tokens": tokenizer.special_tokens}
    if shape.version == 4:
        # Rescaling guards fp16 against overflow, and changes the logits a little.
        own = {"model_type": "rwkv", "rescale_every": 6 * (dtype == torch.float16)}
        return config | own | {"architectures": ["RwkvForCausalLM"]}
    names = {"w": "decay", "a": "a", "v": "v", "g": "gate"}
    ranks = {f"{names[name]}_low_rank_dim": rank for name, rank in shape.ranks.items()}
    own = {"model_type": "rwkv7", "head_dim": shape.head_size, "num_heads": shape.heads}
    own |= {"norm_eps": 1e-5}
    return config | own | ranks | {"architectures": ["RWKV7ForCausalLM"]}
