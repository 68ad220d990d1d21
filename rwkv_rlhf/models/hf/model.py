"""Wraps a Hugging Face causal language model as a `Backbone`, keeping its parameter names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rwkv_rlhf.distributed import compat
from rwkv_rlhf.errors import UserError, first_line, join_first
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.models.heads import LanguageHead
from rwkv_rlhf.models.hf.attention import (
    AttentionLayout,
    Cache,
    concat_caches,
    empty_cache,
    packed_attention,
    select_rows,
)
from rwkv_rlhf.models.merged_adapter import read_model_weights
from rwkv_rlhf.models.rwkv.weight_names import REWARD_KEYS, VISION
from rwkv_rlhf.packing import PackedBatch, pack_rows
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import with_stored_settings
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.support.extras import require_extra
from rwkv_rlhf.support.json_files import read_json
from rwkv_rlhf.text.pretrained_tokenizer import load_pretrained_chat_format

_ATTENTION = "rwkv_rlhf_packed"


def is_transformer(path: Path) -> bool:
    """Returns whether `path` is the folder of a Hugging Face model other than RWKV."""
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    return "rwkv" not in str(config.get("model_type", "rwkv")).lower()


class Transformer(Backbone):
    """A Hugging Face causal language model that runs on packed batches.

    Dropout is turned off, and a language head that was tied to the embeddings is untied.
    """

    has_fixed_state = False

    def __init__(self, causal: Any) -> None:
        config, (vocab_size, width) = causal.config, causal.get_output_embeddings().weight.shape
        ffn_width = getattr(config, "intermediate_size", None) or 4 * width
        sizes = (vocab_size, config.num_hidden_layers, width, ffn_width)
        super().__init__(Architecture(0, *sizes, family=config.model_type))
        self.config, self._prefix = config, causal.base_model_prefix
        self.add_module(self._prefix, causal.base_model)
        self.lm_head = LanguageHead(width, vocab_size, bias=False, device="meta")
        self.lm_head.weight = nn.Parameter(causal.get_output_embeddings().weight.data)
        config.tie_word_embeddings = False
        compat.set_attention_implementation(config, _ATTENTION)
        self._rotary_embeddings: list[Any] = []
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            frequencies = dict(module.named_buffers(recurse=False)).get("inv_freq")
            if frequencies is not None:  # as a buffer, half precision would round it
                del module.inv_freq
                module.inv_freq = frequencies
                self._rotary_embeddings.append(module)

    @classmethod
    def load(cls, path: Path, trust_remote_code: bool) -> "Transformer":
        """Loads a Hugging Face model folder, with its tokenizer and chat template.

        Raises UserError if the model's outputs on a packed batch would differ from its usual
        outputs.
        """
        stored = read_model_weights(path, lambda base: cls.load(locate(base), trust_remote_code))
        causal = _causal_model(path, stored, trust_remote_code)
        if any("dynamic" in str(getattr(module, "rope_type", "")) for module in causal.modules()):
            raise UserError("Dynamic RoPE is not supported: a score would depend on its batch.")
        tokens = torch.arange(1, 7).view(2, 3)
        with torch.no_grad():
            expected = causal(tokens).logits.float()
            model = cls(causal)
            try:
                error = (model(tokens) - expected).norm() / expected.norm()
                whole = len(model.hidden_states(_one_token())[1].pools) == model.architecture.layers
            except (KeyError, TypeError, AttributeError):
                error, whole = 0, False
        if not whole or error > max(16 * torch.finfo(causal.dtype).eps, 1e-3):
            raise UserError(
                f"{causal.config.model_type} models are not supported: they do more than attention "
                "and a plain head, so a packed pass would compute something else."
            )
        if hasattr(causal.config, "auto_map"):
            model.remote_code_files = {file.name: file.read_bytes() for file in path.glob("*.py")}
        model.load_vision(path, stored)
        model.load_training_record(path)
        model.chat_format = with_stored_settings(
            load_pretrained_chat_format(path, trust_remote_code), path
        )
        model.use_tokenizer(model.chat_format.tokenizer)
        return model

    @property
    def emb(self) -> Any:  # type: ignore[override]
        """The input embeddings."""
        return self._body.get_input_embeddings()

    @property
    def head(self) -> LanguageHead:  # type: ignore[override]
        """The language head."""
        return self.lm_head

    @property
    def blocks(self) -> Any:  # type: ignore[override]
        """The decoder layers."""
        return next(module for module in self._body.modules() if isinstance(module, nn.ModuleList))

    @property
    def _body(self) -> Any:
        return self.get_submodule(self._prefix)

    def hidden_states(
        self, batch: PackedBatch, state: Cache | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, Cache]:
        body, attention_layout = self._body, AttentionLayout(batch, state)
        if self.activation_checkpointing and not body.is_gradient_checkpointing:
            body.gradient_checkpointing_enable({"use_reentrant": False})
        x = self.embed(batch, extra)
        for rotary in self._rotary_embeddings:  # avoids a copy to the device in every pass
            rotary.inv_freq = rotary.inv_freq.to(x.device)
        found = body(
            inputs_embeds=x[None],
            position_ids=attention_layout.positions[None],
            use_cache=False,
            attention_layout=attention_layout,
        )
        return found.last_hidden_state[0], attention_layout.cache

    def split_state(self, state: Cache, rows: Sequence[int]) -> list[Cache]:
        return [select_rows(state, [row]) for row in rows]

    def continue_from(
        self, batch: PackedBatch, starts: Sequence[Cache | None]
    ) -> tuple[PackedBatch, Cache | None]:
        if not any(starts):
            return batch, None
        return batch, concat_caches([start or empty_cache(1) for start in starts])

    def prepare_kernel(self, dtype: torch.dtype, device: torch.device) -> str:
        return "torch's attention"

    def transformers_config(self) -> dict[str, Any]:
        ours = {"format_version", "tokenizer", "special_tokens", "template", "reward", "dtype"}
        ours |= {"starting_logits", "chat_format", "vision", "adapter", "base"}
        config = {key: value for key, value in self.config.to_dict().items() if key not in ours}
        return config | {"vocab_size": self.architecture.vocab_size}


def _one_token() -> PackedBatch:
    return pack_rows(torch.ones(1, 1, dtype=torch.int64))


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))


def _causal_model(path: Path, stored: Weights, trust_remote_code: bool) -> Any:
    require_extra("hf", "A model that is not RWKV", "transformers")
    import transformers

    transformers.AttentionInterface.register(_ATTENTION, packed_attention)
    transformers.logging.disable_progress_bar()
    weights = {
        name.removeprefix("rwkv."): tensor
        for name, tensor in stored.items()
        if name not in REWARD_KEYS and not name.removeprefix("rwkv.").startswith(VISION)
    }
    dtypes = {tensor.dtype for tensor in weights.values() if tensor.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        with register_module_parameter_registration_hook(_to_meta):  # type: ignore[arg-type]
            empty = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, dtype=torch.float32
            )
        model, loading = type(empty).from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
        )
        # Constants such as Gemma's embedding scale must not depend on the file's dtype.
        stored_names = empty.state_dict().keys()
        for name, buffer in empty.named_buffers():
            if name not in stored_names:
                model.get_buffer(name).data = buffer
    except Exception as error:  # transformers raises many kinds of error
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{path} needs to run code of its own. If you trust it, set trust_remote_code."
            ) from error
        raise UserError(f"Cannot load {path} as a causal model: {first_line(error)}.") from error
    for problem in ("missing", "unexpected"):
        if keys := sorted(loading[f"{problem}_keys"]):
            raise UserError(f"Cannot load {path}: {problem} keys: {join_first(keys)}.")
    return model
