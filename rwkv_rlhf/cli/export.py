"""`rwkv-rlhf export`"""

from pathlib import Path

import torch

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import RWKV
from rwkv_rlhf.models.export import export as write
from rwkv_rlhf.models.export import foreign_files_at, state_file, surviving_fraction
from rwkv_rlhf.models.transformer import is_transformer
from rwkv_rlhf.options.commands import ExportOptions
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config, refuse_reward_model
from rwkv_rlhf.storage.ownership import refuse_foreign_files


def export(options: ExportOptions) -> None:
    """`rwkv-rlhf export`"""
    target = Path(options.to).expanduser()
    if (options.layout == "blinkdl") != (target.suffix == ".pth" and not target.is_dir()):
        raise UserError(
            f"--to is {target}. Name a file that ends in .pth; or a folder, with --layout "
            "transformers (RWKV-4) or fla (RWKV-7)."
        )
    if read_config(target):
        raise UserError(f"{target} is one of our model folders. Name another.")
    refuse_reward_model(options.model)
    if is_transformer(locate(options.model)):
        raise UserError(f"{options.model} is not RWKV. transformers reads its folder as it is.")
    model = RWKV.load_mmap(options.model)
    if options.state:
        model.load_tuned_state(options.state)
    states = state_file(model, target)
    sources = [locate(source).resolve() for source in (options.model, options.state) if source]
    for path in filter(None, (target, states)):
        fix = f"{path} holds more than an earlier export, so choose another name."
        refuse_foreign_files(foreign_files_at(path), fix)
        if path.resolve() in sources:
            raise UserError(f"{path} is what is being exported. Choose another name.")
        if path.exists() and not options.overwrite:
            raise UserError(f"{path} exists. Choose another name, or replace it with --overwrite.")
    dtype = getattr(torch, options.dtype)
    write(model, target, options.layout, dtype)
    console.info(f"Wrote {target}: {model.architecture}, in {options.dtype}.")
    if dtype != torch.float32 and any(weight.dtype != dtype for weight in model.parameters()):
        _report_rounding(model, options, dtype)
    if states:
        console.info(
            f"Its tuned state is also in {states}. For RWKV-7 the rwkv package does not read it "
            "by itself: put layer i's time_state in entry 3 * i + 1 of the state.",
            "yellow",
        )
    if model.has_tokenizer and (special := model.chat_format.tokenizer.special_tokens):
        ids = ", ".join(
            f"{token} is {model.chat_format.tokenizer.encode(token)[0]}" for token in special
        )
        console.info(f"Add the special tokens to the tokenizer that you use: {ids}.", "yellow")


def _report_rounding(model: RWKV, options: ExportOptions, dtype: torch.dtype) -> None:
    starting_logits = read_config(locate(options.model)).get("starting_logits")
    if not starting_logits or options.state:
        console.info(
            f"{options.dtype} rounds the weights. What that loses of a fine-tuning is unknown, as "
            "this model does not record where it started."
        )
        return
    survives = surviving_fraction(model, starting_logits, dtype)
    message = f"{survives:.0%} of training's change to the logits survives in {options.dtype}."
    if survives < 0.5:
        console.info(f"Warning: only {message} Export with --dtype float32.", "yellow")
    else:
        console.info(message)
