"""Reads a resumed run's stored options, which take precedence over the current defaults."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rwkv_rlhf.options.config_file import read_config_file
from rwkv_rlhf.options.dotted import flatten, option_types
from rwkv_rlhf.options.run import UNCUT_MAX_LENGTH, RunOptions
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.storage.checkpoint import Checkpoint
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.text import ByteTokenizer, ChatFormat

_NEVER_INHERITED = {"output_dir", "overwrite", "resume"}
_REWARD_SOURCES = {"reward.model", "reward.function"}


def find_stored_config(options: RunOptions, method_name: str) -> Path | None:
    """Returns the path of `config.yaml` for the run that `options.resume` names, or None."""
    if options.resume == "auto":
        own = RunFolder.from_options(options, method_name)
        folder = own if own.checkpoints() else None
    else:
        folder = RunFolder.containing(Path(options.resume).expanduser()) if options.resume else None
    return _own_config(folder)


def resumed_defaults(checkpoint: Checkpoint, options_class: type[RunOptions]) -> dict[str, Any]:
    """Returns the resumed run's values for the options that are chosen automatically if unset.

    The keys are dotted option names. The values apply even if the command unsets those options, or
    if the checkpoint has been moved out of its run folder.
    """
    config = _own_config(RunFolder.containing(checkpoint.path))
    stored = inherited_options(config, options_class, given=()) if config else {}
    model = read_config(checkpoint.model_folder)
    chat_format = ChatFormat(ByteTokenizer()).with_stored(model)
    is_old = checkpoint.format_version < 3  # whose run truncated by default
    return {
        "trainer.precision": checkpoint.read_metadata().fingerprint.get("trainer.precision", 32),
        "trainer.tf32": stored.get("trainer.tf32") or False,
        "model.compile": stored.get("model.compile") or False,
        "model.activation_checkpointing": stored.get("model.activation_checkpointing") or False,
        "data.max_length": stored.get("data.max_length", UNCUT_MAX_LENGTH if is_old else None),
        "data.max_tokens": stored.get("data.max_tokens") or 0,
        "data.template": chat_format.template,
        "data.template_version": chat_format.version,
        "data.drop_earlier_reasoning": chat_format.drop_earlier_reasoning,
    }


def inherited_options(
    config: Path, options_class: type[RunOptions], given: Collection[str]
) -> dict[str, Any]:
    """Returns the values in a stored config for the options that are not in `given`."""
    types, replaced = option_types(options_class), _NEVER_INHERITED.union(given)
    # Length options are replaced together, as are reward options: a leftover could contradict.
    lengths = {
        name for name in types if name.endswith((".max_steps", ".max_epochs", ".iterations"))
    }
    if replaced & lengths:
        replaced |= lengths
    stored = flatten(read_config_file(str(config)), types)
    if replaced & _REWARD_SOURCES:
        replaced |= {*_REWARD_SOURCES, "reward.ensemble"}
        if not any(map(stored.get, ("reward.url", "reward.judge.url", "tools.environment"))):
            replaced.add("reward.weights")  # kept only if some stored sources remain
    return {name: value for name, value in stored.items() if name in types.keys() - replaced}


def _own_config(folder: RunFolder | None) -> Path | None:
    return folder.config if folder and folder.config in folder.own_outputs() else None
