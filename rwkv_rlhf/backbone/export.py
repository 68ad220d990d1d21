"""Writes a language model in another tool's layout."""

from pathlib import Path

import torch

from rwkv_rlhf.backbone.model import RWKV
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.weights import Weights


def export(model: RWKV, target: Path, dtype: torch.dtype) -> None:
    weights = {name: x.to(dtype).contiguous() for name, x in model.state_dict().items()}
    if lost := next((name for name, x in weights.items() if not x.isfinite().all()), None):
        raise UserError(f"{lost} is not finite in {dtype}, so nothing was exported.")
    with atomic.writing(target) as staged:
        with staged.open("wb") as file:
            torch.save(weights | _first_layer_fillers(model, dtype), file)
        stored = RWKV.from_pretrained(staged).state_dict()
        if not all(torch.equal(stored[name], x.float()) for name, x in weights.items()):
            raise OSError(f"{target} did not read back as it was written.")


def _first_layer_fillers(model: RWKV, dtype: torch.dtype) -> Weights:
    """RWKV-7's first layer never reads these, but BlinkDL's training code expects them."""
    shape = model.architecture
    if shape.version != 7:
        return {}
    width, rank = shape.width, shape.ranks.get("v", 32)
    shapes = {"v0": (1, 1, width), "v1": (width, rank), "v2": (rank, width)}
    return {f"blocks.0.att.{name}": torch.zeros(size, dtype=dtype) for name, size in shapes.items()}
