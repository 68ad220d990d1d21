"""Builds the backbone, adapter and chat format that a run's options describe."""

from dataclasses import replace
from pathlib import Path

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import RWKV, Architecture, Backbone, load_backbone_mmap
from rwkv_rlhf.models.adapters import Lora, StateTuning, adapter_folder, read_adapter_config
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.models.vision.model import SCRATCH, Vision
from rwkv_rlhf.options.run import AdapterOptions, ModelOptions
from rwkv_rlhf.storage.model_folder import is_reward_model, load_tokenizer
from rwkv_rlhf.text import ChatFormat, ExtendedTokenizer, WorldTokenizer

SIZES = ("version", "layers", "width", "head_size")


def build_backbone(options: ModelOptions) -> Backbone:
    """Loads `model.base`, or creates a new RWKV model, and applies the other model options.

    Loaded weights stay memory-mapped from their file.
    """
    given = {name: size for name in SIZES if (size := getattr(options, name)) is not None}
    if options.base is None:
        tokenizer = load_tokenizer(options.tokenizer or WorldTokenizer.name)
        vocab_size = 65536 if isinstance(tokenizer, WorldTokenizer) else tokenizer.size
        rwkv: Backbone = RWKV(Architecture.new(vocab_size, **given))
        rwkv.use_tokenizer(tokenizer)
    else:
        rwkv = load_backbone_mmap(options.base, options.tokenizer, options.trust_remote_code)
        assume_chat_if_world(rwkv, options.base)
        path = Path(options.base).expanduser()
        rwkv.origin = str(path.absolute()) if path.exists() else options.base, weights_digest(rwkv)
    if options.state:
        if options.base is None:
            raise UserError(
                "model.state needs the model that the state was tuned for. Name it in model.base."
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
    _add_vision(rwkv, options)
    rwkv.activation_checkpointing = bool(options.activation_checkpointing)
    return rwkv


def _add_vision(model: Backbone, options: ModelOptions) -> None:
    size, tokens = options.image_size, options.image_tokens
    if options.vision and not model.vision:
        model.attach_vision(Vision.new(options.vision, size, tokens, model.architecture.width))
    if not (vision := model.vision):
        if size or tokens or options.trainable:
            raise UserError(
                "model.image_size, model.image_tokens and model.trainable need model.vision."
            )
        return
    stored = {
        "vision": vision.source,
        "image_size": vision.preprocessing.image_size,
        "image_tokens": vision.tokens,
    }
    for name, found in stored.items():
        if (given := getattr(options, name)) and _same_path(given) != _same_path(found):
            raise UserError(
                f"model.{name} is {given}, but {options.base} has {found}. Leave it unset: "
                f"--model.{name} null"
            )
    set_trainable(model, options)


def _same_path(value: object) -> Path:
    return Path(str(value)).expanduser().absolute()  # as config.yaml holds a local folder


def set_trainable(model: Backbone, options: ModelOptions) -> None:
    """Freezes the parts of a vision-language model that `model.trainable` leaves out.

    A model without a vision encoder is unchanged.
    """
    if vision := model.vision:
        trainable = options.trainable or ("all" if vision.source == SCRATCH else "language_model")
        if trainable == "projector":
            model.requires_grad_(False)
        vision.set_trainable(trains_encoder=trainable == "all")


def attach_adapter(
    rwkv: Backbone,
    options: AdapterOptions,
    as_reference: bool = False,
    quantization: str | None = None,
) -> None:
    """Attaches the LoRA or state-tuning adapter that the options ask for, if any.

    Set `as_reference` if the model will also serve as its own reference model.
    """
    if options.path:
        folder = adapter_folder(options.path)
        rwkv.adapter = Lora.from_pretrained(rwkv, folder, as_reference)
        rwkv.chat_format = rwkv.chat_format.with_stored(read_adapter_config(folder))
    elif options.kind == "lora":
        rwkv.adapter = Lora(rwkv, options.rank, options.alpha, options.targets)
    elif options.kind == "state":
        rwkv.adapter = StateTuning(rwkv)
    if rwkv.adapter:
        rwkv.adapter.quantization = quantization or rwkv.adapter.quantization
        trained_on = options.path and read_adapter_config(folder).get("quantization")
        if trained_on and not rwkv.adapter.quantization:
            raise UserError(
                f"{options.path} was trained on a base in {trained_on}, and has learned to correct "
                f"that. Say --model.quantization {trained_on}."
            )


def load_chat_format(options: ModelOptions) -> ChatFormat:
    """Returns the chat format of the model that the options describe.

    Without `model.base`, no language model is built.
    """
    if options.base:
        return build_backbone(options).chat_format
    tokenizer = load_tokenizer(options.tokenizer or WorldTokenizer.name)
    special = options.special_tokens
    chat_format = ChatFormat(ExtendedTokenizer(tokenizer, special) if special else tokenizer)
    if not options.vision:
        return chat_format
    vision = Vision.new(options.vision, options.image_size, options.image_tokens, width=1)
    return replace(chat_format, image_tokens=vision.tokens)


def assume_chat_if_world(model: Backbone, source: str) -> None:
    """Sets the `chat` template on a language model that has the World tokenizer and no template.

    RWKV's World and G1 models were trained on chats, but their files store no template.
    """
    if not model.has_tokenizer or model.chat_format.template:
        return
    if model.chat_format.tokenizer.name == WorldTokenizer.name and not is_reward_model(source):
        model.chat_format = replace(model.chat_format, template="chat")
