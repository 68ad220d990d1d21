"""Trains a reward model without one fold of the rows, and judges that fold's labels with it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch

from rwkv_rlhf.audit.rows import AuditedRow, as_sources
from rwkv_rlhf.data.record import comparisons
from rwkv_rlhf.methods.launch import run_method
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.dotted import replace_options
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.runs.takeover import plan_takeover
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.support.imports import PythonObject


def judge_fold(
    options: RunOptions, others: Sequence[AuditedRow], fold: Sequence[AuditedRow]
) -> list[float | None]:
    """Trains on `others`, and returns the probability of the label of each row in `fold`.

    Unless the options name validation data, the model's temperature is fitted to the fold.
    """
    data = {"data.train": others} | ({} if options.data.val else {"data.val": fold})
    changes = {
        name: [{"path": PythonObject(x), "columns": x.columns} for x in as_sources(rows)]
        for name, rows in data.items()
    }
    final = run_method("rm", replace_options(options, changes)).final

    reward = ModelReward([str(final)], normalize=False, trusted=options.model.trust_remote_code)
    reward.to(_device_of(options), "auto")
    records = [record for each in fold for record in each.records]
    scores = reward.score_heads(records, show_progress=True).mean(-1)
    log_odds = scores.double() / reward.models[0].temperature
    by_record = iter(log_odds.split([len(record.responses) for record in records]))
    probabilities = []
    for each in fold:
        of_pairs = [
            float((own[i] - own[j]).sigmoid())
            for record, own in zip(each.records, by_record, strict=False)
            for i, j, chance in comparisons(len(own), record.ranks, record.probability)
            if chance > 0.5
        ]
        probabilities.append(mean(of_pairs) if of_pairs else None)
    return probabilities


def delete_weights(options: RunOptions) -> None:
    """Deletes a finished fold's model and checkpoints, and keeps its config and metrics."""
    folder = RunFolder.from_options(options, "rm")
    plan = plan_takeover(folder, replace(options, overwrite=True, resume=None), [])
    for path in filter(Path.is_dir, plan.paths_to_remove):
        atomic.remove_atomically(path)


def _device_of(options: RunOptions) -> torch.device:
    accelerator, devices = options.trainer.accelerator, options.trainer.devices
    device = best_device("cuda" if accelerator == "gpu" else accelerator)
    if device.type == "cuda" and isinstance(devices, list):
        return torch.device("cuda", devices[0])
    return device
