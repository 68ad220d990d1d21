"""How a run takes over its folder: what it resumes from, what it removes, and what it refuses."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import OnlineRunOptions
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.runs.folder import (
    MOVE_OR_CHOOSE_ANOTHER,
    RunFolder,
    foreign_files_in_checkpoint,
)
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.checkpoint import Checkpoint, DamagedCheckpointError
from rwkv_rlhf.storage.ownership import refuse_foreign_files


@dataclass(frozen=True)
class TakeoverPlan:
    """Decided before the long work starts, and carried out once all other checks have passed."""

    folder: RunFolder
    resume_from: Checkpoint | None
    continues_in_place: bool  # the checkpoint is this folder's own
    paths_to_remove: list[Path]
    damaged_checkpoints: list[Checkpoint]

    def carry_out(self, config: str) -> None:
        """On rank 0. It ends by writing `config.yaml`."""
        self.folder.claim(self.folder.config)  # first, so that a kill leaves a known folder
        for checkpoint in self.damaged_checkpoints:  # the run will need their names
            suffixes = (f".damaged{number or ''}" for number in count())
            free = (
                path for path in map(checkpoint.path.with_suffix, suffixes) if not path.exists()
            )
            console.info(f"The damaged checkpoint is kept as {checkpoint.path.rename(next(free))}.")
        for path in self.paths_to_remove:
            atomic.remove_atomically(path)
        atomic.write_text(self.folder.claim(self.folder.config), config)


@contextmanager
def lock_run_folder(folder: RunFolder) -> Iterator[None]:
    """Refuses a second live run. The lock dies with its process. A refused run leaves no trace."""
    lineage = [folder.path.absolute(), *folder.path.absolute().parents]
    missing = list(takewhile(lambda path: not path.exists(), lineage))
    nearest = lineage[len(missing)]
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(
            f"Cannot write to output_dir {folder.path}: {nearest} is no writable folder."
        )
    if not console.is_rank_zero():
        yield
        return
    try:
        held = FileLock(folder.lock_file).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another run is using {folder.path}. Wait for it, or choose another --output_dir."
        ) from None
    with held:
        try:
            yield
        finally:
            if not folder.marker.exists():
                with suppress(OSError):
                    folder.lock_file.unlink()
                    for created in missing:
                        created.rmdir()


def plan_takeover(folder: RunFolder, options: RunOptions, inputs: Sequence[Path]) -> TakeoverPlan:
    """Raises UserError for a run that would lose something. `inputs` are what it will read."""
    checkpoints = folder.checkpoints()
    resume_from, damaged = _find_resume_checkpoint(options.resume, checkpoints)
    newest_sound = [checkpoint for checkpoint in checkpoints if checkpoint not in damaged][-1:]
    in_place = resume_from is not None and any(
        checkpoint.path.resolve() == resume_from.path.resolve() for checkpoint in newest_sound
    )
    outputs = [
        path
        for path in folder.outputs()
        if path != folder.samples or isinstance(options, OnlineRunOptions)
    ]
    foreign = [file for path in outputs for file in folder.foreign_files_at(path)]
    foreign += [
        entry.path
        for entry in folder.entries_named_as_checkpoints()
        if not entry.was_written_by_a_run()
    ]
    if folder.checkpoints_folder.is_file():
        foreign.append(folder.checkpoints_folder)
    refuse_foreign_files(foreign, MOVE_OR_CHOOSE_ANOTHER)
    if in_place:
        return TakeoverPlan(folder, resume_from, True, [], damaged)

    earlier = folder.own_outputs()
    has_weights = checkpoints or folder.final in earlier or folder.last_good in earlier
    may_start_again = options.resume == "auto" and not has_weights
    if (earlier or checkpoints) and not (options.overwrite or may_start_again):
        going_on = "go on with --resume auto, " if checkpoints else ""
        if resume_from and resume_from.path.parent.resolve() == folder.checkpoints_folder.resolve():
            raise UserError(
                f"{folder.path} has checkpoints after {resume_from.path.name}. To go on from that "
                "one, choose another --output_dir; or from the newest, use --resume auto."
            )
        raise UserError(
            f"{folder.path} holds an earlier run. Choose another --output_dir, {going_on}"
            "or replace it with --overwrite true."
        )
    for checkpoint in checkpoints:
        try:
            refuse_foreign_files(foreign_files_in_checkpoint(checkpoint), MOVE_OR_CHOOSE_ANOTHER)
            earlier.append(checkpoint.path)
        except DamagedCheckpointError:
            damaged.append(checkpoint)
    for needed in [*inputs, *([resume_from.path] if resume_from else [])]:
        if any(needed.resolve().is_relative_to(path.resolve()) for path in earlier):
            raise UserError(f"Overwriting would delete {needed}. Choose another --output_dir.")
    return TakeoverPlan(folder, resume_from, False, earlier, damaged)


def _find_resume_checkpoint(
    resume: str | None, checkpoints: Sequence[Checkpoint]
) -> tuple[Checkpoint | None, list[Checkpoint]]:
    """The checkpoint that `resume` names, verified; and the damaged ones after it."""
    if not resume:
        return None, []
    named = None if resume == "auto" else Checkpoint(Path(resume).expanduser())
    if named:
        try:
            named.verify()
        except DamagedCheckpointError as error:
            advice = "--resume auto falls back to an older checkpoint."
            raise UserError(f"{error} {advice} {_weights_alone(named)}") from None
        if named.path.resolve() not in [checkpoint.path.resolve() for checkpoint in checkpoints]:
            return named, []
    problems: dict[Checkpoint, str] = {}
    for checkpoint in reversed(checkpoints):
        try:
            if not (named and named.path.resolve() == checkpoint.path.resolve()):
                checkpoint.verify()
                if named:  # a newer one is sound
                    return named, []
        except DamagedCheckpointError as error:
            problems[checkpoint] = str(error)
            continue
        for problem in problems.values():
            console.info(f"Warning: {problem} Falling back to {checkpoint.path}.", "yellow")
        return checkpoint, list(problems)
    if problems:
        found = " ".join(problems.values())
        raise UserError(f"{found} No checkpoint there is sound. {_weights_alone(checkpoints[-1])}")
    return None, []


def _weights_alone(checkpoint: Checkpoint) -> str:
    return (
        "To go on from the weights alone, if those are whole, use a new --output_dir and no "
        f"--resume: --model.base {checkpoint.model_folder}"
    )
