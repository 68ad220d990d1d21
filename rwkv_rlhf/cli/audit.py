"""The `rwkv-rlhf audit` command, which sorts preference data by how suspect its labels are."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.audit.folds import delete_weights, judge_fold
from rwkv_rlhf.audit.rows import AuditedRow, as_sources, assign_folds, find_repeats, read_rows
from rwkv_rlhf.data.files.sources import find_sources
from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.models import control_tokens_of
from rwkv_rlhf.options.commands import AuditOptions
from rwkv_rlhf.options.data_sources import parse_sources
from rwkv_rlhf.options.dotted import flatten, option_types, replace_options
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.storage.audit_file import PROBABILITY_COLUMN, AuditFile
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.setup.checks import check_options

# These options do not change the probabilities, so they may differ when an audit is resumed.
_INCIDENTAL = (
    *("output_dir", "overwrite", "resume", "checkpoint.", "data.train", "data.cache_dir"),
    *("data.max_tokens", "model.activation_checkpointing", "model.compile", "model.kernel"),
    *("trainer.logger", "trainer.profiler", "trainer.log_every", "trainer.enable_progress_bar"),
)


def audit(own: AuditOptions, options: RewardRunOptions) -> None:
    """Judges each row's label with a model from the other folds, and writes the sorted rows."""
    options = _for_one_fold(own, options)
    check_options(options)
    model = options.model
    tokens = control_tokens_of(
        [model.base] if model.base else [], model.trust_remote_code, model.tokenizer
    )
    if any(source.weight for source in parse_sources(options.data.train)):
        console.info("An audit learns from every row alike, so the sources' weights are not used.")
    rows = read_rows(find_sources(options.data.train), options.data, tokens)
    folds = assign_folds(rows, own.folds, options.seed)
    settings = _settings(own, options, rows)
    output = AuditFile(Path(own.to).expanduser(), settings, options.overwrite)
    _print_repeats(rows)
    if output.folds:
        console.info(f"{len(output.folds)} of the {own.folds} folds are done already.")

    # Another audit's unfinished fold must never be resumed, so the settings name the folder.
    digest = hashlib.sha256(to_json(settings).encode()).hexdigest()[:8]
    for number in range(len(output.folds), own.folds):
        console.info(f"\nFold {number + 1} of {own.folds}: {len(folds[number]):,} rows.", "bold")
        folder = Path(options.output_dir or "runs/audit", f"{digest}-fold-{number + 1}")
        resume = None if options.overwrite else "auto"
        of_fold = replace(options, output_dir=str(folder), resume=resume)
        others = sorted(index for fold in folds if fold is not folds[number] for index in fold)
        selected = ([rows[index] for index in indices] for indices in (others, folds[number]))
        output.add_fold(judge_fold(of_fold, *selected))
        delete_weights(of_fold)

    found = {
        index: probability
        for fold, probabilities in zip(folds, output.folds, strict=True)
        for index, probability in zip(fold, probabilities, strict=True)
        if probability is not None
    }
    order = sorted(range(len(rows)), key=lambda index: found.get(index, 2))
    readable = (index for index in order if not rows[index].row.problem)
    output.write(rows[at].row.values | {PROBABILITY_COLUMN: found.get(at)} for at in readable)
    _print_summary(list(found.values()), rows, output.path)


def _for_one_fold(own: AuditOptions, options: RewardRunOptions) -> RewardRunOptions:
    """Returns the options of `rm` with the audit's data, and refuses those that cannot apply."""
    trainer, data = options.trainer, own.data or options.data.train
    if not data:
        raise UserError("Name the preference data to audit with --data FILE.")
    if options.rm.objective not in (None, "preferences") or options.rm.attributes:
        raise UserError("audit judges preferences. Leave rm.objective and rm.attributes unset.")
    if options.resume not in (None, "auto"):
        raise UserError("An audit resumes when you repeat its command. Leave out --resume.")
    devices = 1 if trainer.devices == "auto" else trainer.devices
    if (len(devices) if isinstance(devices, list) else devices) != 1 or (
        trainer.num_nodes or 1
    ) > 1:
        raise UserError("audit trains on one device. Set trainer.devices to 1, or to [INDEX].")
    changes = {"data.train": data, "trainer.devices": devices, "rm.objective": "preferences"}
    return replace_options(options, changes)


def _settings(
    own: AuditOptions, options: RewardRunOptions, rows: Sequence[AuditedRow]
) -> dict[str, Any]:
    """Returns what decides the probabilities, by the names of the options."""
    values = flatten(asdict(options), option_types(type(options)))
    kept = {x: hide_in_options(y, x) for x, y in values.items() if not x.startswith(_INCIDENTAL)}
    kept |= {"data": [source.digest() for source in as_sources(rows)], "folds": own.folds}
    settings: dict[str, Any] = json.loads(to_json(kept))
    return settings


def _print_repeats(rows: Sequence[AuditedRow]) -> None:
    has_several_sources = len({each.source for each in rows}) > 1

    def place(index: int) -> str:
        each = rows[index]
        return f"{each.source.name}, {each.place}" if has_several_sources else each.place

    verbs = {"duplicates": "repeats", "contradictions": "contradicts"}
    for kind, found in find_repeats(rows).items():
        listed = [f"{place(index)} {verbs[kind]} {place(earlier)}" for earlier, index in found]
        examples = f" ({join_first(listed, 10, '; ')})" if found else ""
        line = f"{kind.capitalize()}: {len(found):,}{examples}."
        console.out.print(console.escape_controls(line), soft_wrap=True)


def _print_summary(probabilities: Sequence[float], rows: Sequence[AuditedRow], path: Path) -> None:
    table = [
        ("Rows with a probability", len(probabilities)),
        ("Below 0.5: the model prefers the other side", sum(x < 0.5 for x in probabilities)),
        ("Below 0.2", sum(x < 0.2 for x in probabilities)),
        ("Ties and rows that are left out", len(rows) - len(probabilities)),
    ]
    console.out.print(console.table(("Result", "Rows"), table))
    is_moved = any(each.source.folder.resolve() != path.parent.resolve() for each in rows)
    if is_moved and any(record.has_images for each in rows for record in each.records):
        console.info("Relative image paths still start from the input's folder.", "yellow")
    console.info(f"{path} has the rows, the most suspect first. `rwkv-rlhf label` reads it.")
