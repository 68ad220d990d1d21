"""Writes a language model in another tool's layout."""

from pathlib import Path

import torch

from rwkv_rlhf.backbone.model import RWKV
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.weights import Weights


def state_file(model: RWKV, target: Path) -> Path | None:
    """Where a tuned state also goes by itself, as BlinkDL's tools take it."""
    return target.with_stem(f"{target.stem}-state") if model.architecture.tuned_state else None


def export(model: RWKV, target: Path, dtype: torch.dtype) -> None:
    weights = {name: x.to(dtype, copy=True).contiguous() for name, x in model.state_dict().items()}
    if lost := next((name for name, x in weights.items() if not x.isfinite().all()), None):
        raise UserError(f"{lost} is not finite in {dtype}, so nothing was exported.")
    with atomic.writing(target) as staged:
        with staged.open("wb") as file:
            torch.save(weights | _first_layer_fillers(model, dtype), file)
        stored = RWKV.mapped(staged).state_dict()
        if not all(torch.equal(stored[name], x) for name, x in weights.items()):
            raise OSError(f"{target} did not read back as it was written.")
    if states := state_file(model, target):
        with atomic.writing(states) as staged, staged.open("wb") as file:
            torch.save({name: x for name, x in weights.items() if "time_state" in name}, file)


def _first_layer_fillers(model: RWKV, dtype: torch.dtype) -> Weights:
    """RWKV-7's first layer never reads these, but BlinkDL's training code expects them."""
    shape = model.architecture
    if shape.version != 7:
        return {}
    width, rank = shape.width, shape.ranks.get("v", 32)
    shapes = {"v0": (1, 1, width), "v1": (width, rank), "v2": (rank, width)}
    return {f"blocks.0.att.{name}": torch.zeros(size, dtype=dtype) for name, size in shapes.items()}
