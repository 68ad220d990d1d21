"""The `README.md` of a run's final model, as the Hugging Face hub shows it."""

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from rwkv_rlhf.data.tokenized.mixture import Mixture
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.options.data_sources import path_of
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.storage.hub import parse_hub_name
from rwkv_rlhf.support.imports import PythonObject
from rwkv_rlhf.training.context import RunContext

_POLICY = """from rwkv_rlhf import Policy

policy = Policy.from_pretrained(folder)
print(policy.generate(["Hello!"], max_new_tokens=32)[0][0].text)"""
_REWARD_MODEL = """from rwkv_rlhf import RewardModel

model = RewardModel.from_pretrained(folder)
print(model.score("What is 2 + 2?", ["4", "5"]))"""


def model_card(context: RunContext, backbone: Backbone, is_policy: bool, metrics: Metrics) -> str:
    """Returns the Markdown model card of the final model.

    The card may be published, so local files are named without their directories.
    """
    options, steps = context.options, context.trainer_setup.trainer.global_step
    bases = list(filter(None, [options.model.base]))
    paths, mixture = list(map(path_of, options.data.train)), context.data.mixture
    header = {
        "library_name": "rwkv_rlhf",
        "tags": ["rwkv_rlhf", context.method_name],
        "base_model": _hub_ids(bases),
        "datasets": _hub_ids(paths),
    }
    facts = {
        "Architecture": backbone.architecture,
        "Base": _names(bases) or "none: it was trained from scratch",
        "Vision encoder": backbone.vision and _names([backbone.vision.source]),
        "Method": f"`{context.method_name}`, {steps:,} steps of "
        f"{context.batch_plan.global_batch_size:,} records, at a peak learning rate of "
        f"{options.optim.lr:g}",
        "Adapter": options.adapter.kind and f"{options.adapter.kind}, merged into the weights",
        "Data": f"{_names(paths)}: {len(context.data.train):,} records to train, and "
        f"{len(context.data.val):,} to validate",
        "Mixture": mixture and _shares(paths, mixture),
        "Template": backbone.chat_format.template,
    }
    stage = "val/" if any(name.startswith("val/") for name in metrics) else "train/"
    rows = [f"| {_code(name)} | {x:.4g} |" for name, x in metrics.items() if name.startswith(stage)]
    parts = [
        f"---\n{yaml.safe_dump({key: x for key, x in header.items() if x}, sort_keys=False)}---",
        f"# A {'language' if is_policy else 'reward'} model trained with rwkv_rlhf",
        "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items() if fact),
        "\n".join(["## Metrics\n", "| Metric | At the end |", "|---|---|", *rows]) if rows else "",
        "## How to load it\n\n`folder` is the path of this folder, or its id on the hub.",
        f"```python\n{_POLICY if is_policy else _REWARD_MODEL}\n```",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _shares(paths: Iterable[str], mixture: Mixture) -> str:
    sources = zip(paths, mixture.shares, strict=True)
    return ", ".join(f"{float(share):.1%} from {_names([path])}" for path, share in sources)


def _hub_ids(sources: Iterable[str]) -> list[str]:
    """Returns the hub repository ids among the sources.

    Local paths are absolute by now, so none is mistaken for an id.
    """
    names = (parse_hub_name(source.partition("#")[0]) for source in sources)
    return [name.repo for name in names if name]


def _names(sources: Iterable[str]) -> str:
    def name(source: str) -> str:
        if isinstance(source, PythonObject):
            return "rows from Python"
        path = Path(source)
        own = f"{path.parent.name}/final" if path.name == "final" else path.name
        return _code(own if path.is_absolute() else source)

    return ", ".join(map(name, sources))


def _code(text: str) -> str:
    """Formats text as inline Markdown code, replacing characters that could break out of it."""
    return "`" + re.sub(r"[`|\x00-\x1f\ud800-\udfff]", "_", text) + "`"
