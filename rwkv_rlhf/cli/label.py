"""The `rwkv-rlhf label` command, which serves a web page for labelling preference pairs."""

from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY, SCORABLE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.evaluation.policies import sample
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.models import control_tokens_of
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.commands import LabelOptions
from rwkv_rlhf.serve.labelling.queue import LabelQueue
from rwkv_rlhf.serve.labelling.selection import choose_pairs, join_by_prompt
from rwkv_rlhf.serve.server import run_server
from rwkv_rlhf.storage.audit_file import PROBABILITY_COLUMN
from rwkv_rlhf.storage.label_database import SUFFIXES, LabelDatabase
from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text.image_marks import map_images


def label(options: LabelOptions) -> None:
    """Serves the labelling page, and stores the answers in the database `--to`."""
    path = Path(options.to).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(
            f"--to must end in {' or '.join(SUFFIXES)}, so that training recognises it."
        )

    def build(key: str) -> object:
        from rwkv_rlhf.serve.labelling.routes import build_label_app

        return build_label_app(build_queue(options), key)

    try:
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another `label` command has {path} open. Several people can share its page."
        ) from None
    with lock:
        run_server(options, build, f"Answers go to {path}. The page is")


def build_queue(options: LabelOptions) -> LabelQueue:
    """Opens the label database, and returns the queue of reply pairs to ask about.

    Replies come from the data or from `--policy`. With `--reward_model`, the pairs on which its
    heads disagree most come first. Otherwise the output of `audit` is asked about in its order.
    """
    kind, policies = (PROMPT_ONLY, [options.policy]) if options.policy else (SCORABLE, [])
    tokens = control_tokens_of(policies or options.reward_model, options.trust_remote_code)
    records = read_records(options.data, kind, options, keep=True, control_tokens=tokens)
    database = LabelDatabase(Path(options.to).expanduser(), for_writing=True)
    is_audited = not options.policy and all(
        PROBABILITY_COLUMN in (x.columns or ()) for x in records
    )
    if is_audited:  # each row is a comparison of its own, even if several share a prompt
        records = [own for record in records for own in join_by_prompt([record])]
    else:
        records = join_by_prompt(records)
    if options.policy:
        records = join_by_prompt(_sample(options, options.policy, records[: options.prompts]))
    usable = [record for record in records if len(record.responses) > 1]
    if not usable:
        raise UserError(
            "No prompt has two replies that differ. Write some with `generate --samples 4`, or "
            "name a --policy."
        )
    if len(usable) < len(records):
        console.info(
            f"{len(records) - len(usable):,} prompts have no two replies that differ.", "yellow"
        )
    rewards = _score(options, usable) if options.reward_model else None
    stored = [_with_references(record, database) for record in usable]
    started = database.started_pairs().values()
    pairs = choose_pairs(
        stored, rewards, options.pairs_per_prompt, options.seed, started, is_audited
    )
    return LabelQueue(database, pairs, options.repeat_fraction)


def _with_references(record: Record, database: LabelDatabase) -> Record:
    """Returns the record with its images named as in the database, and no longer by path."""
    prompt, *responses = (
        map_images(text, lambda image: Image(database.refer_to(image)))
        for text in (record.prompt, *record.responses)
    )
    return Record(prompt, tuple(responses))


def _sample(options: LabelOptions, source: str, records: Sequence[Record]) -> list[Record]:
    model = load_policy(
        source,
        best_device(options.device),
        options.dtype,
        trust_remote_code=options.trust_remote_code,
        prompts=[record.prompt for record in records],
        thinking=options.sampling.thinking,
    )
    requests = sample(model, records, options.sampling, [options.seed], options.samples)
    return list(map(as_record, requests))


def _score(options: LabelOptions, records: Sequence[Record]) -> Sequence[Tensor]:
    """Returns, for each record, the reward ensemble's scores in log-odds: [responses, members]."""
    from rwkv_rlhf.rewards.model import ModelReward  # which imports Lightning

    reward = ModelReward(options.reward_model, normalize=False, trusted=options.trust_remote_code)
    if reward.size < 2 or not all(model.gives_log_odds for model in reward.models):
        raise UserError(
            "--reward_model needs several heads, to measure their disagreement. Train it on "
            "preferences, with --rm.heads 8."
        )
    reward.to(best_device(options.device), options.dtype)
    members = [x.score_heads(records, show_progress=True) / x.temperature for x in reward.models]
    return list(torch.cat(members, -1).split([len(record.responses) for record in records]))
