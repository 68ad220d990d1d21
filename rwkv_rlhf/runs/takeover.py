"""Prepares the output folder for a run: finds the checkpoint to resume, and what to delete."""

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
    """What a run will resume from, and what it will delete from its output folder.

    The plan is made before the model and data are loaded, and carried out only after all other
    checks have passed.
    """

    folder: RunFolder
    resume_from: Checkpoint | None
    continues_in_place: bool  # the checkpoint is this folder's own
    paths_to_remove: list[Path]
    damaged_checkpoints: list[Checkpoint]

    def carry_out(self, config: str) -> None:
        """Renames corrupt checkpoints, deletes the replaced outputs, and writes `config.yaml`.

        Call it on rank 0 only. `config` is the file's text.
        """
        self.folder.claim(self.folder.config)  # first, so a killed run's folder is recognised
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
    """Locks the run folder, and raises UserError if it is unwritable or another run is using it.

    The lock is released if the process dies. If the run fails before it writes any output, the lock
    file and any new folders are removed.
    """
    lineage = [folder.path.absolute(), *folder.path.absolute().parents]
    missing = list(takewhile(lambda path: not path.exists(), lineage))
    nearest = lineage[len(missing)]
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(
            f"Cannot write to output_dir {folder.path}: {nearest} is not a writable folder."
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
    """Decides what a run resumes from and deletes in its output folder, without changing it.

    Raises UserError if the run would destroy a user's file, an earlier run (without `overwrite`),
    or one of `inputs`, the paths that it will read.
    """
    checkpoints = folder.checkpoints()
    resume_from, damaged = _find_resume_checkpoint(options.resume, checkpoints)
    newest_sound = [checkpoint for checkpoint in checkpoints if checkpoint not in damaged][-1:]
    in_place = resume_from is not None and any(
        checkpoint.path.resolve() == resume_from.path.resolve() for checkpoint in newest_sound
    )
    outputs = [
        path
        for path in folder.outputs()
        if path not in folder.sample_files or isinstance(options, OnlineRunOptions)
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
        going_on = "resume it with --resume auto, " if checkpoints else ""
        if resume_from and resume_from.path.parent.resolve() == folder.checkpoints_folder.resolve():
            raise UserError(
                f"{folder.path} has checkpoints after {resume_from.path.name}. To resume from that "
                "one, choose another --output_dir. To resume from the newest, use --resume auto."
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
    """Returns the verified checkpoint that `resume` selects, and the corrupt ones after it."""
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
                if named:  # a newer checkpoint is valid
                    return named, []
        except DamagedCheckpointError as error:
            problems[checkpoint] = str(error)
            continue
        for problem in problems.values():
            console.info(f"Warning: {problem} Falling back to {checkpoint.path}.", "yellow")
        return checkpoint, list(problems)
    if problems:
        found, newest = " ".join(problems.values()), checkpoints[-1]
        raise UserError(
            f"{found} Every checkpoint in {newest.path.parent} is corrupt. {_weights_alone(newest)}"
        )
    return None, []


def _weights_alone(checkpoint: Checkpoint) -> str:
    return (
        "To train from the weights alone, if they are intact, use a new --output_dir and no "
        f"--resume: --model.base {checkpoint.model_folder}"
    )
