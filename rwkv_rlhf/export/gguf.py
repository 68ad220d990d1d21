"""Exports RWKV-6 and RWKV-7 models as GGUF files for llama.cpp, with a Modelfile for Ollama."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.export.chat_templates import jinja_template, ollama_template
from rwkv_rlhf.models.parameters import clone_sharing_weights
from rwkv_rlhf.models.rwkv.model import RWKV
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.ownership import has_mark
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.support.extras import require_extra
from rwkv_rlhf.text import ChatFormat

END_TOKEN = "<|endoftext|>"  # not llama.cpp's usual <s>, which is also an HTML tag
_WRITER_KEY, _MODELFILE_HEADER = "general.exported_by", "# Written by rwkv_rlhf.\n"
_TYPES = {"float32": "F32", "float16": "F16", "q8_0": "Q8_0"}
_MATRIX = re.compile(r"(^emb|^head|\.(receptance|key|value|gate|output))\.weight$")
_TRANSPOSED = re.compile(r"\.([wavg][12]|time_maa_w[12]|time_decay_w[12])$")
_FUSED = {7: [f"x_{letter}" for letter in "rwkvag"], 6: [f"time_maa_{x}" for x in "wkvrg"]}
_NAMES = {  # regex substitutions from our tensor names to llama.cpp's, applied in order
    r"^emb": "token_embd",
    r"^blocks\.0\.ln0": "token_embd_norm",
    r"^ln_out": "output_norm",
    r"^head": "output",
    r"^blocks": "blk",
    r"\.ln1": ".attn_norm",
    r"\.ln2": ".attn_norm_2",
    r"\.ln_x": ".ln",
    r"\.(time_maa|x)_(?=[xkr]$)": ".lerp_",
    r"\.time_faaaa": ".first",
    r"\.time_(maa_)?": ".",
    r"\.att\.": ".time_mix_",
    r"\.ffn\.": ".channel_mix_",
}
_RANKS = {
    "w": "attention.decay_lora_rank",
    "a": "attention.iclr_lora_rank",
    "v": "attention.value_residual_mix_lora_rank",
    "g": "attention.gate_lora_rank",
    "mix": "time_mix_extra_dim",
    "decay": "time_decay_extra_dim",
}


def modelfile_path(target: Path) -> Path:
    """Returns the path of the Ollama Modelfile that is written beside a GGUF file."""
    return target.with_suffix(".Modelfile")


def is_exported_gguf(path: Path) -> bool:
    """Returns whether `path` is a GGUF file or a Modelfile that `export_gguf` wrote."""
    return has_mark(path, "GGUF", _WRITER_KEY, "rwkv_rlhf") or has_mark(path, _MODELFILE_HEADER)


def export_gguf(model: RWKV, target: Path, dtype: str) -> None:
    """Writes the model as a GGUF file, verifies it by reading it back, and adds a Modelfile.

    Only the large matrices are stored in `dtype`, since llama.cpp needs the rest in float32.
    """
    gguf = _import_gguf()
    _check_fits(model, dtype)
    with atomic.writing(target) as staged:
        writer = gguf.GGUFWriter(staged, f"rwkv{model.architecture.version}")
        writer.add_string(_WRITER_KEY, "rwkv_rlhf")
        _add_architecture(writer, model, dtype)
        _add_vocabulary(writer, model.chat_format, model.architecture.vocab_size)
        written = {}
        for name, tensor in _tensors(model).items():
            data, kind = _quantize(name, tensor, dtype)
            writer.add_tensor(renamed := _gguf_name(name), data, raw_dtype=kind)
            written[renamed] = data
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(staged).tensors}
        if not all(np.array_equal(stored[x].ravel(), data.ravel()) for x, data in written.items()):
            raise OSError(f"{target} did not read back as it was written.")
    atomic.write_text(modelfile_path(target), _modelfile(model.chat_format, target))


def rounded_as_gguf(model: RWKV, dtype: str) -> RWKV:
    """Returns a copy of the model with its weights rounded as a GGUF export in `dtype` would be."""
    gguf, rounded = _import_gguf(), clone_sharing_weights(model)
    for name, parameter in rounded.named_parameters():
        if _MATRIX.search(name):
            parameter.data = torch.tensor(gguf.dequantize(*_quantize(name, parameter.data, dtype)))
    return rounded


def _import_gguf() -> Any:
    require_extra("gguf", "This export", "gguf")
    import gguf

    return gguf


def _check_fits(model: RWKV, dtype: str) -> None:
    shape, problem = model.architecture, ""
    if dtype not in _TYPES:
        raise UserError(f"For GGUF, --dtype is one of: {', '.join(_TYPES)}.")
    if shape.version not in (6, 7):
        problem = f"it runs RWKV-6 and 7, and this is {shape}"
    elif shape.head_size not in (64, 128):
        problem = f"its kernels are for heads of 64 or 128, and these have {shape.head_size}"
    elif shape.tuned_state:
        problem = "it has no place for a tuned state"
    elif shape.head_norm_eps != 64e-5:
        problem = f"it normalises a head with an epsilon of 0.00064, not {shape.head_norm_eps:g}"
    elif not model.chat_format.tokenizer.pieces():
        problem = "it would tokenise as World does, and this model has a tokenizer.json"
    if problem:
        raise UserError(f"llama.cpp would get this model wrong: {problem}. Export a .pth.")


def _add_architecture(writer: Any, model: RWKV, dtype: str) -> None:
    shape, kinds = model.architecture, _import_gguf().LlamaFileType
    writer.add_file_type(kinds["ALL_F32" if dtype == "float32" else f"MOSTLY_{_TYPES[dtype]}"])
    writer.add_context_length(2**20)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_wkv_head_size(shape.head_size)
    writer.add_head_count(0)
    writer.add_layer_norm_eps(1e-5)
    for name, rank in (({"v": 32} if shape.version == 7 else {}) | shape.ranks).items():
        writer.add_uint32(f"{writer.arch}.{_RANKS[name]}", rank)


def _add_vocabulary(writer: Any, chat_format: ChatFormat, size: int) -> None:
    kinds, tokenizer = _import_gguf().TokenType, chat_format.tokenizer
    tokens = [(END_TOKEN, kinds.CONTROL)]
    tokens += [(_escaped(piece), kinds.NORMAL) for piece in tokenizer.pieces()[1:]]
    # A control token would never be printed.
    tokens += [(_escaped(text.encode()), kinds.USER_DEFINED) for text in tokenizer.special_tokens]
    tokens += [(f"[PAD{token}]", kinds.UNUSED) for token in range(len(tokens), size)]
    writer.add_tokenizer_model("rwkv")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    if chat_format.template == "bot" and (mark := chat_format.stop_tokens - {0}):
        writer.add_eot_token_id(*mark)  # so that a client need not name a stop
    # Otherwise llama.cpp's server would strip the template's start token, and not add its own.
    writer.add_add_bos_token(False)
    writer.add_chat_template(jinja_template(chat_format))


def _escaped(piece: bytes) -> str:
    return repr(piece)[2:-1]


def _tensors(model: RWKV) -> Weights:
    """Returns the model's weights in llama.cpp's shapes, still under this package's names."""
    shape, weights = model.architecture, model.state_dict() | model.unread_weights(torch.float32)
    tensors = {}
    for layer in range(shape.layers):
        mixes = [weights.pop(f"blocks.{layer}.att.{name}") for name in _FUSED[shape.version]]
        tensors[f"blocks.{layer}.att.lerp_fused"] = torch.stack(mixes).reshape(len(mixes), 1, 1, -1)
    for name, tensor in weights.items():
        if _TRANSPOSED.search(name):
            tensor = tensor.mT
        elif not (_MATRIX.search(name) or name.endswith("time_faaaa")):
            tensor = tensor.flatten()
        tensors[name] = tensor
    return tensors


def _gguf_name(name: str) -> str:
    for pattern, replacement in _NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name if name.endswith((".weight", ".bias")) else f"{name}.weight"


def _quantize(name: str, tensor: Tensor, dtype: str) -> tuple[Any, Any]:
    """Returns a tensor's data as it is stored in the GGUF file, and its GGML type."""
    gguf = _import_gguf()
    if not _MATRIX.search(name):
        dtype = "float32"
    elif dtype == "q8_0" and tensor.shape[-1] % 32:  # q8_0 quantises blocks of 32 values
        dtype = "float16"
    if not tensor.to(torch.float32 if dtype == "float32" else torch.float16).isfinite().all():
        raise UserError(f"{name} is not finite in {dtype}, so nothing was exported.")
    kind = gguf.GGMLQuantizationType[_TYPES[dtype]]
    return gguf.quantize(tensor.float().contiguous().numpy(), kind), kind


def _modelfile(chat_format: ChatFormat, target: Path) -> str:
    """Returns the text of an Ollama Modelfile.

    It needs its own template: Ollama ignores the GGUF's Jinja, and would send the bare message.
    """
    lines = [f'FROM "./{target.name}"']
    if not chat_format.jinja:
        lines.append(f'TEMPLATE """{ollama_template(chat_format, END_TOKEN)}"""')
    lines += [f'PARAMETER stop """{stop}"""' for stop in chat_format.stop_strings]
    return _MODELFILE_HEADER + "\n".join(lines) + "\n"
