"""The run's fingerprint, which lists the settings that must not change for an exact resume.

Checkpoints store the fingerprint, so its keys must not be reworded. Version 1 of the fingerprint
differs only in how it hashes the training data.
"""

import json
from dataclasses import astuple
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.data.tokenized.mixture import Mixture
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.storage.checkpoint import Checkpoint
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.context import RunContext

FINGERPRINT_VERSION = 2
_DATA_KEY = "the training data, as tokens"
_SPLIT_KEY = "the split"  # absent if the run's validation split depends on its seed
_MIXTURE_KEY = "the weights in data.train"  # absent in checkpoints from before there were any
_JOINED = "unset"


def stored_split_seed(checkpoint: Checkpoint | None) -> int | None:
    """Returns the seed of the resumed run's validation split, if the split depended on a seed.

    Otherwise, and for a new run, it returns None: the split is the same for every seed.
    """
    stored = checkpoint.read_metadata().fingerprint if checkpoint else {}
    return None if _SPLIT_KEY in stored else stored.get("seed")


def compute_run_fingerprint(
    context: RunContext, backbone: Backbone, of_the_method: dict[str, Any]
) -> dict[str, Any]:
    """Returns, as JSON values, the settings that must not change when the run is resumed.

    `of_the_method` holds the entries that the training method adds.
    """
    optim, adapter = context.options.optim, context.options.adapter
    adapter_settings: dict[str, Any] = {
        "kind": adapter.kind,
        "rank": adapter.rank,
        "alpha": adapter.alpha,
        "targets": adapter.targets,
        "path": bool(adapter.path),
    }
    if quantization := context.options.model.quantization:
        adapter_settings["on a base in"] = quantization
    fingerprint: dict[str, Any] = {
        "the command": context.method_name,
        "the model": backbone.architecture.as_stored(),
        "the starting weights": context.base_digest,
        "the adapter": adapter_settings if adapter.kind else None,
        "trainer.precision": context.trainer_setup.trainer.precision,
        _DATA_KEY: context.data.digest[:16],
        _MIXTURE_KEY: _describe_mixture(context.data.mixture),
        "the records in a step": context.batch_plan.global_batch_size,
        "the sharding": context.trainer_setup.sharding_description,
        "seed": context.options.seed,
        "optim.name": optim.name,
        "optim.args": optim.args,
        "optim.betas": optim.betas,
        "optim.eps": optim.eps,
        "optim.weight_decay": optim.weight_decay,
        "optim.layerwise_lr": optim.layerwise_lr,
        "optim.my_pile_stage": optim.my_pile_stage,
    }
    if context.data.stored_split_seed is None:
        fingerprint[_SPLIT_KEY] = "the same for every seed"
    if vision := backbone.vision:
        frozen = sum(not weight.requires_grad for weight in backbone.parameters())
        fingerprint["the images"] = [vision.tokens, *astuple(vision.preprocessing)]
        fingerprint["the frozen tensors, by model.trainable"] = frozen
    return dict(json.loads(json.dumps(fingerprint | of_the_method)))


def _describe_mixture(mixture: Mixture | None) -> str:
    if not mixture:
        return _JOINED
    sources = zip(mixture.shares, mixture.sizes, strict=True)
    return " + ".join(f"{share} from {size} records" for share, size in sources)


def check_resumable(
    checkpoint: Checkpoint, context: RunContext, fingerprint: dict[str, Any]
) -> None:
    """Raises UserError if the run's settings differ from the checkpoint's, listing the changes.

    It also raises if the checkpoint is past the run's last step.
    """
    stored = checkpoint.read_metadata()
    if stored.fingerprint_version == 1:
        fingerprint = fingerprint | {_DATA_KEY: context.data.version_1_digest()[:16]}
    earlier = {_MIXTURE_KEY: _JOINED} | stored.fingerprint
    changes = [
        f"\n  {name}: was {earlier.get(name, 'not stored')}, is {value}"
        for name, value in fingerprint.items()
        if name not in earlier or earlier[name] != value
    ]
    if _SPLIT_KEY not in stored.fingerprint and _DATA_KEY in "".join(changes):
        changes.append(
            "\nIf the data and its options are unchanged, then the release that began this run "
            "misread the data, and this one reads it differently. CHANGELOG.md lists such cases."
        )
    if changes:
        raise UserError(
            f"Cannot resume from {checkpoint.path}, as the run has changed:{''.join(changes)}"
            "\nUndo these changes. Or start a new run from the weights, in a new output_dir and "
            f"without --resume: --model.base {checkpoint.path}"
        )
    if stored.step > context.total_steps:
        raise UserError(
            f"{checkpoint.path} is at step {stored.step}, and this run ends at "
            f"{context.total_steps}. Increase the run's number of steps or epochs."
        )


def describe_plan(options: RunOptions, planned_steps: int) -> str:
    """Serialises the planned steps and the callbacks, so that a resume can detect a change."""
    return to_json([planned_steps, hide_in_options(options.trainer.callbacks, "trainer.callbacks")])


def steps_to_take(options: RunOptions, planned_steps: int, resume_from: Checkpoint | None) -> int:
    """Returns the step at which the run should end, which is normally `planned_steps`.

    A resumed run that a callback had stopped ends at its checkpoint's step, unless its length or
    its callbacks have changed.
    """
    stored = resume_from.read_metadata() if resume_from else None
    if stored and stored.stopped_plan == describe_plan(options, planned_steps):
        console.info(
            "A callback has stopped this run, so it takes no more steps. To train further, change "
            "its length or trainer.callbacks."
        )
        return stored.step
    return planned_steps
