"""The `rwkv-rlhf export` command, which converts an RWKV model for other runtimes."""

import json
import re
import shlex
from pathlib import Path

import torch

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.export.gguf import END_TOKEN, export_gguf, modelfile_path, rounded_as_gguf
from rwkv_rlhf.export.pytorch import export as write
from rwkv_rlhf.export.pytorch import foreign_files_at, state_file, surviving_fraction
from rwkv_rlhf.models import RWKV
from rwkv_rlhf.models.factory import assume_chat_if_world
from rwkv_rlhf.models.hf.model import is_transformer
from rwkv_rlhf.options.commands import ExportOptions
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config, refuse_reward_model
from rwkv_rlhf.storage.ownership import refuse_foreign_files
from rwkv_rlhf.text.templates.settings import with_template

_LAYOUT_OF_SUFFIX = {".pth": "blinkdl", ".gguf": "gguf"}


def export(options: ExportOptions) -> None:
    """Writes the model as a `.pth` file, a GGUF file, or a transformers or fla folder."""
    target = Path(options.to).expanduser()
    _check_target(target, options)
    model = _load(options)
    if options.layout == "gguf":
        _check_overwrite([target, modelfile_path(target)], options)
        assume_chat_if_world(model, options.model)
        export_gguf(model, target, options.dtype)
    else:
        _check_overwrite([target, state_file(model, target)], options)
        write(model, target, options.layout, getattr(torch, options.dtype))
    console.info(f"Wrote {target}: {model.architecture}, in {options.dtype}.")
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in model.parameters()}
    if options.dtype != "float32" and dtypes != {options.dtype}:
        _report_rounding(model, options)
    if options.layout == "gguf":
        _say_how_to_run(model, target)
    elif options.layout == "blinkdl":
        _say_what_to_add(model, target)


def _check_target(target: Path, options: ExportOptions) -> None:
    by_suffix = None if target.is_dir() else _LAYOUT_OF_SUFFIX.get(target.suffix)
    if by_suffix != (options.layout if options.layout in _LAYOUT_OF_SUFFIX.values() else None):
        raise UserError(
            f"--to is {target}. Name a file that ends in .pth; one that ends in .gguf, with "
            "--layout gguf; or a folder, with --layout transformers (RWKV-4) or fla (RWKV-7)."
        )
    if options.dtype == "q8_0" and options.layout != "gguf":
        raise UserError("--dtype q8_0 needs --layout gguf.")
    if read_config(target):
        raise UserError(f"{target} is a model folder saved by rwkv-rlhf. Name another target.")


def _load(options: ExportOptions) -> RWKV:
    refuse_reward_model(options.model)
    if is_transformer(locate(options.model)):
        raise UserError(f"{options.model} is not RWKV. transformers can load it without export.")
    model = RWKV.load_mmap(options.model)
    if model.architecture.folded_ln0:
        raise UserError(
            f"{options.model} has its first LayerNorm folded into the embeddings, which no export "
            "layout can store. Start from the release's .pth file."
        )
    if options.template:
        model.chat_format = with_template(model.chat_format, options.template)
    if options.state:
        model.load_tuned_state(options.state)
    if model.vision:
        console.info(
            f"Warning: the layout of {options.layout} has no place for the vision encoder and the "
            "projector. The export is the language model alone, and reads no images.",
            "yellow",
        )
        model.vision = None
    return model


def _check_overwrite(paths: list[Path | None], options: ExportOptions) -> None:
    sources = [locate(source).resolve() for source in (options.model, options.state) if source]
    for path in filter(None, paths):
        fix = f"{path} holds files that no export wrote, so choose another name."
        refuse_foreign_files(foreign_files_at(path), fix)
        if path.resolve() in sources:
            raise UserError(f"{path} is the source of this export. Choose another name.")
        if path.exists() and not options.overwrite:
            raise UserError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def _say_what_to_add(model: RWKV, target: Path) -> None:
    if states := state_file(model, target):
        console.info(
            f"Its tuned state is also in {states}. For RWKV-7 the rwkv package does not read it "
            "by itself: put layer i's time_state in entry 3 * i + 1 of the state.",
            "yellow",
        )
    if model.has_tokenizer and model.chat_format.template == "bot":
        console.info("In other tools, prompt it as User✿…✿\\nBot✿, and stop at ✿.", "yellow")
    if model.has_tokenizer and (special := model.chat_format.tokenizer.special_tokens):
        ids = ", ".join(
            f"{token} is {model.chat_format.tokenizer.encode(token)[0]}" for token in special
        )
        console.info(f"Add the special tokens to the tokenizer that you use: {ids}.", "yellow")


def _say_how_to_run(model: RWKV, target: Path) -> None:
    file, modelfile = (shlex.quote(str(path)) for path in (target, modelfile_path(target)))
    name = re.sub(r"[^a-z0-9]+", "-", target.stem.lower()).strip("-") or "rwkv"
    console.info("To run it:")
    console.info(f"  llama-server -m {file} -c 4096")
    console.info(f"  ollama create {name} -f {modelfile} && ollama run {name}")
    if stops := model.chat_format.stop_strings:
        console.info(f'A client of llama-server should send "stop": {json.dumps(stops)}.')
    console.info(f"A prompt that is not a chat must start with {END_TOKEN}.")
    if model.chat_format.jinja:
        console.info(
            f"Warning: Ollama reads no Jinja. Add your template to {modelfile} as a TEMPLATE.",
            "yellow",
        )


def _report_rounding(model: RWKV, options: ExportOptions) -> None:
    starting_logits = read_config(locate(options.model)).get("starting_logits")
    if not starting_logits or options.state:
        console.info(
            f"{options.dtype} rounds the weights. How much of the fine-tuning this loses is "
            "unknown, as this model does not record where it started."
        )
        return
    if options.layout == "gguf":
        exported = rounded_as_gguf(model, options.dtype)
        survives = surviving_fraction(model, starting_logits, torch.float32, exported)
    else:
        survives = surviving_fraction(model, starting_logits, getattr(torch, options.dtype))
    message = f"{survives:.0%} of training's change to the logits survives in {options.dtype}."
    if survives < 0.5:
        console.info(f"Warning: only {message} Export with --dtype float32.", "yellow")
    else:
        console.info(message)
