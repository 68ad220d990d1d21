"""`rwkv-rlhf export`"""

from pathlib import Path

import torch

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import RWKV
from rwkv_rlhf.models.export import FILES, state_file
from rwkv_rlhf.models.export import export as write
from rwkv_rlhf.models.transformer import is_transformer
from rwkv_rlhf.options.tools import ExportOptions
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config, refuse_reward_model


def export(options: ExportOptions) -> None:
    """`rwkv-rlhf export`"""
    target = Path(options.to).expanduser()
    if (options.layout == "blinkdl") != (target.suffix == ".pth" and not target.is_dir()):
        raise UserError(
            f"--to is {target}. Name a file that ends in .pth; or a folder, with --layout "
            "transformers (RWKV-4) or fla (RWKV-7)."
        )
    if target.is_dir() and not {path.name for path in target.iterdir()} <= FILES:
        raise UserError(f"{target} holds more than an earlier export. Name another folder.")
    if read_config(target):
        raise UserError(f"{target} is one of our model folders. Name another.")
    refuse_reward_model(options.model)
    if is_transformer(locate(options.model)):
        raise UserError(f"{options.model} is not RWKV. transformers reads its folder as it is.")
    model = RWKV.load_mmap(options.model)
    states = state_file(model, target)
    for path in (target, states):
        if path and path.exists() and not options.overwrite:
            raise UserError(f"{path} exists. Choose another name, or replace it with --overwrite.")
    write(model, target, options.layout, getattr(torch, options.dtype))
    console.info(f"Wrote {target}: {model.architecture}, in {options.dtype}.")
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
