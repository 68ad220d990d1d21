"""`rwkv-rlhf export`"""

from pathlib import Path

import torch

from rwkv_rlhf import console
from rwkv_rlhf.backbone import RWKV
from rwkv_rlhf.backbone.export import export as write
from rwkv_rlhf.backbone.export import state_file
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.tools import ExportOptions
from rwkv_rlhf.storage.model_folder import refuse_reward_model


def export(options: ExportOptions) -> None:
    target = Path(options.to).expanduser()
    if target.suffix != ".pth" or target.is_dir():
        raise UserError(f"--to must name a file that ends in .pth, and is {target}.")
    refuse_reward_model(options.model)
    model = RWKV.mapped(options.model)
    states = state_file(model, target)
    for each in (target, states):
        if each and each.exists() and not options.overwrite:
            raise UserError(f"{each} exists. Choose another name, or replace it with --overwrite.")
    write(model, target, getattr(torch, options.dtype))
    console.say(f"Wrote {target}: {model.architecture}, in {options.dtype}.")
    if states:
        console.say(
            f"Its tuned state is also in {states}. For RWKV-7 the rwkv package does not read it "
            "by itself: put layer i's time_state in entry 3 * i + 1 of the state.",
            "yellow",
        )
    if model.codec and (special := model.codec.tokenizer.special_tokens):
        ids = ", ".join(f"{each} is {model.codec.tokenizer.encode(each)[0]}" for each in special)
        console.say(f"The file holds no tokenizer. Add these to the one you use: {ids}.", "yellow")
