"""The backbone that the model options describe."""

from dataclasses import replace

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import RWKV, Architecture, Backbone, load_backbone_mmap
from rwkv_rlhf.models.adapters import Lora, StateTuning, adapter_folder, read_adapter_config
from rwkv_rlhf.options.run import AdapterOptions, ModelOptions
from rwkv_rlhf.storage.model_folder import is_reward_model, load_tokenizer
from rwkv_rlhf.text import ChatFormat, ExtendedTokenizer, WorldTokenizer

SIZES = ("version", "layers", "width", "head_size")


def build_backbone(options: ModelOptions) -> Backbone:
    """A base's weights stay mapped from their file."""
    given = {name: size for name in SIZES if (size := getattr(options, name)) is not None}
    if options.base is None:
        tokenizer = load_tokenizer(options.tokenizer or WorldTokenizer.name)
        vocab_size = 65536 if isinstance(tokenizer, WorldTokenizer) else tokenizer.size
        rwkv: Backbone = RWKV(Architecture.new(vocab_size, **given))
        rwkv.use_tokenizer(tokenizer)
    else:
        rwkv = load_backbone_mmap(options.base, options.tokenizer, options.trust_remote_code)
        assume_chat_if_world(rwkv, options.base)
    if options.state:
        if options.base is None:
            raise UserError(
                "model.state goes on top of the model it was tuned for. Name that in model.base."
            )
        rwkv.load_tuned_state(options.state)
    for name, size in given.items():
        if (found := getattr(rwkv.architecture, name)) != size:
            raise UserError(
                f"model.{name} is {size}, but {options.base or 'RWKV-4'} has {found or 'none'}. "
                f"Leave it unset: --model.{name} null"
            )
    if options.special_tokens:
        rwkv.add_tokens(options.special_tokens)
    rwkv.activation_checkpointing = options.activation_checkpointing
    return rwkv


def attach_adapter(rwkv: Backbone, options: AdapterOptions, as_reference: bool = False) -> None:
    """With `as_reference`, the model will also serve as its own reference model."""
    if options.path:
        folder = adapter_folder(options.path)
        rwkv.adapter = Lora.from_pretrained(rwkv, folder, as_reference)
        rwkv.chat_format = rwkv.chat_format.with_stored(read_adapter_config(folder))
    elif options.kind == "lora":
        rwkv.adapter = Lora(rwkv, options.rank, options.alpha, options.targets)
    elif options.kind == "state":
        rwkv.adapter = StateTuning(rwkv)


def load_chat_format(options: ModelOptions) -> ChatFormat:
    """Without building a model from scratch."""
    if options.base:
        return build_backbone(options).chat_format
    tokenizer = load_tokenizer(options.tokenizer or WorldTokenizer.name)
    special = options.special_tokens
    return ChatFormat(ExtendedTokenizer(tokenizer, special) if special else tokenizer)


def assume_chat_if_world(model: Backbone, source: str) -> None:
    """World and G1 models were trained on chats, though their files store no template."""
    if not model.has_tokenizer or model.chat_format.template:
        return
    if model.chat_format.tokenizer.name == WorldTokenizer.name and not is_reward_model(source):
        model.chat_format = replace(model.chat_format, template="chat")
