"""Works out whether a run fits on a GPU, from its options alone, and which changes would help.

It builds the run's models without their weights, and hands them to the estimator of a real run.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.launch import find_method
from rwkv_rlhf.models import RWKV, Architecture, Backbone, load_backbone_mmap
from rwkv_rlhf.models.factory import attach_adapter, build_backbone
from rwkv_rlhf.models.frozen import held_bytes, prepare_frozen
from rwkv_rlhf.models.parameters import clone_sharing_weights
from rwkv_rlhf.models.reference_model import clone_for_reference
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.dotted import as_list, get_option, option_types, replace_options
from rwkv_rlhf.options.online import OnlineRunOptions, PolicyGradientRunOptions
from rwkv_rlhf.options.run import UNCUT_MAX_LENGTH, RunOptions
from rwkv_rlhf.rl.rollout_engine import generation_bytes
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import is_reward_model
from rwkv_rlhf.storage.weights import read_weights
from rwkv_rlhf.text import WorldTokenizer
from rwkv_rlhf.training.setup import token_budget
from rwkv_rlhf.training.setup.checks import check_compatible
from rwkv_rlhf.training.setup.device_defaults import default_precision
from rwkv_rlhf.training.setup.memory import GenerationBytes, RunModels, estimate_memory
from rwkv_rlhf.training.setup.placement import use_frozen_training_layers
from rwkv_rlhf.training.setup.resolve import resolve_lengths
from rwkv_rlhf.training.setup.trainer import TrainerSetup, build_trainer

# The released RWKV-7 models: layers, width, and the ranks w, a, v and g. 13.3B's are assumed.
RELEASED_SIZES = {
    "0.1B": (12, 768, (64, 64, 32, 128)),
    "0.4B": (24, 1024, (64, 64, 32, 128)),
    "1.5B": (24, 2048, (96, 96, 64, 256)),
    "2.9B": (32, 2560, (96, 96, 64, 320)),
    "7.2B": (32, 4096, (128, 128, 96, 480)),
    "13.3B": (61, 4096, (128, 128, 96, 480)),
}
# What may be advised, from the least to the most effect on the result or on the speed.
_REMEDIES: list[tuple[str, Any]] = [
    ("data.max_tokens", token_budget.USEFUL_TOKENS),
    ("model.activation_checkpointing", True),
    ("trainer.precision", "bf16-mixed"),
    ("adapter.kind", "lora"),
    ("optim.name", "adamw_8bit"),
    ("reward.offload", True),
    ("reward.quantization", "nf4"),
    ("model.quantization", "nf4"),
    ("ppo.critic", "head"),
    ("generation.slots", 8),
    ("data.max_tokens", 512),
]


class Plan(NamedTuple):
    """Where one GPU's memory goes in a run. Sizes are in bytes."""

    model: str
    parts: dict[str, float]
    usable: float
    tokens: int  # in the pass that `parts` counts
    max_tokens: int  # what the run would choose, or was given; 0 is no limit
    activation_checkpointing: bool
    assumptions: list[str]

    @property
    def total(self) -> float:
        """The sum of the parts."""
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        """Whether the total is within the usable memory."""
        return self.total <= self.usable


class Planner:
    """Plans runs of one method on one GPU. It downloads nothing, and reads no data."""

    def __init__(
        self, method_name: str, options: RunOptions, size: str | None, memory: int
    ) -> None:
        """`size` names a released model, in place of `model.base`. `memory` is in bytes."""
        self._module_class, self._memory = find_method(method_name).module_class, memory
        self._backbone = _backbone_to_plan(options, size)
        self._built: dict[object, Backbone] = {}
        self._frozen_bytes: dict[object, int] = {}
        has_base = size or options.model.base
        self._options = replace_options(options, {"model.base": None, "adapter.path": None})
        self._base = "named" if has_base else None
        if options.adapter.path:
            self._options = replace_options(self._options, {"adapter.kind": "lora"})

    def plan(self, changes: dict[str, Any] | None = None) -> Plan:
        """Returns the plan of the run with those changes. Raises UserError if it cannot work."""
        options, notes = replace_options(self._options, changes or {}), list[str]()
        on_cpu = options.trainer.accelerator == "cpu"
        precision = options.trainer.precision or default_precision(options, has_bf16=not on_cpu)
        options = replace_options(options, {"trainer.precision": precision})
        check_compatible(replace_options(options, {"model.base": self._base}))
        setup = _trainer_without_devices(options)
        options = resolve_lengths(self._module_class, options, self._backbone)
        models = self._models(options, setup, None if on_cpu else self._memory, notes)

        stays_whole = token_budget.why_batches_stay_whole(options, self._backbone)
        record = _record_tokens(options)
        whole_tokens = record if stays_whole else 0
        estimate = partial(estimate_memory, models, setup, options.optim.name, on_cpu=on_cpu)
        budget = token_budget.choose_budget(options, estimate, self._memory, on_cpu, whole_tokens)
        tokens = options.data.max_tokens or max(token_budget.USEFUL_TOKENS, whole_tokens)
        if not budget.max_tokens:
            tokens = options.data.batch_size * record
        if stays_whole or not budget.max_tokens:
            notes.append(f"Records are not cut, and each is taken to hold {record:,} tokens.")
        parts = budget.estimate.resident | {"activations": budget.estimate.microbatch(tokens)}
        return Plan(
            str(self._backbone.architecture),
            {name: size for name, size in parts.items() if size},
            token_budget.USABLE_FRACTION * self._memory,
            tokens,
            budget.max_tokens,
            budget.activation_checkpointing,
            notes,
        )

    def fewest_changes(self) -> dict[str, Any] | None:
        """Returns the fewest changes of options with which the run fits, or None if none do."""
        remedies = list(self._remedies())
        if not self._fits_with(dict(remedies)):
            return None
        # Finding those that no answer can do without first spares most of the search.
        needed = [x for x in remedies if not self._fits_with(_all_but(x, remedies))]
        others = [remedy for remedy in remedies if remedy not in needed]
        choices = (x for count in range(len(others) + 1) for x in combinations(others, count))
        return next(filter(self._fits_with, (dict([*needed, *chosen]) for chosen in choices)))

    def _remedies(self) -> Iterator[tuple[str, Any]]:
        """Yields those that the method has, that differ, and that go with the other options."""
        options, known = self._options, option_types(type(self._options))
        chosen_by_the_run = {
            "data.max_tokens",
            "model.activation_checkpointing",
            "trainer.precision",
        }
        has_reward_model = "reward.model" in known and get_option(options, "reward.model")
        for name, value in _REMEDIES:
            if name not in known or (current := get_option(options, name)) == value:
                continue
            if current is None and name in chosen_by_the_run and value != 512:
                continue
            if name.startswith("ppo.") and not has_reward_model:
                continue
            if name.startswith("reward.") and not (has_reward_model or _monitor_models(options)):
                continue
            if name == "adapter.kind" and current:
                continue
            needs = (
                {"adapter.kind": options.adapter.kind or "lora"}
                if name.startswith("model.q")
                else {}
            )
            try:
                changed = replace_options(options, {"model.base": self._base, name: value} | needs)
                check_compatible(changed)
            except UserError:
                continue
            yield name, value

    def _fits_with(self, changes: dict[str, Any]) -> bool:
        try:
            return self.plan(changes).fits
        except UserError:
            return False

    def _models(
        self, options: RunOptions, setup: TrainerSetup, gpu_bytes: int | None, notes: list[str]
    ) -> RunModels:
        trains_policy = self._module_class.trains_policy
        policy = self._trained(self._backbone, options, setup, trains_policy)
        placed = nn.ModuleList([policy])
        if options.needs_reference_model and (reference := clone_for_reference(policy)):
            placed.append(reference)
        known = option_types(type(options))

        def value(name: str) -> Any:
            return get_option(options, name) if name in known else None

        others, critic_is_a_copy = [], value("ppo.critic") in ("auto", "reward")
        rewards = as_list(value("reward.model"))
        for source in [*rewards, *_monitor_models(options), *as_list(value("distill.teacher"))]:
            if not Path(source).expanduser().exists():
                notes.append(f"{source} is not on this machine, so it counts as the policy's size.")
                model = self._backbone
            elif is_reward_model(source) or source == value("distill.teacher"):
                model = load_backbone_mmap(source, None, options.model.trust_remote_code)
            else:  # a classifier from transformers
                elements = sum(x.numel() for x in read_weights(locate(source)).values())
                others.append(elements * setup.compute_dtype.itemsize)
                continue
            key = source, not gpu_bytes, setup.compute_dtype, value("reward.quantization")
            if key not in self._frozen_bytes:
                prepare_frozen(frozen := clone_sharing_weights(model), *key[1:])
                self._frozen_bytes[key] = sum(held_bytes(frozen, setup.compute_dtype, {}).values())
            others.append(self._frozen_bytes[key])
            if critic_is_a_copy and source in rewards:
                placed.append(self._trained(model, options, setup, trains_policy=False))
                critic_is_a_copy = False
        generation = GenerationBytes()
        if isinstance(options, OnlineRunOptions):
            generation = generation_bytes(policy, options, setup, gpu_bytes)
        head = policy.head if trains_policy else None
        return RunModels(
            placed,
            head,
            others,
            options.offloads_rewards,
            generation,
            options.keeps_last_good_weights,
        )

    def _trained(
        self, base: Backbone, options: RunOptions, setup: TrainerSetup, trains_policy: bool
    ) -> Backbone:
        """Returns a copy of the base with the run's adapter, frozen layers and dtypes set up.

        The copies are cached by those settings.
        """
        identity = base.architecture, options.adapter, options.model.quantization, trains_policy
        if (key := repr([*identity, setup.compute_dtype])) not in self._built:
            model = self._built[key] = clone_sharing_weights(base)
            attach_adapter(model, options.adapter, quantization=options.model.quantization)
            if not trains_policy:
                model.head.requires_grad_(False)
            use_frozen_training_layers(model, options, setup)
        return self._built[key]


def _monitor_models(options: RunOptions) -> list[str]:
    return options.reward.monitored().model if isinstance(options, PolicyGradientRunOptions) else []


def _all_but(left_out: tuple[str, Any], remedies: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the remedies without one, and without any that cannot work without that one."""
    changes = dict(remedy for remedy in remedies if remedy != left_out)
    if left_out[0] == "adapter.kind":
        changes.pop("model.quantization", None)
    return changes


def _backbone_to_plan(options: RunOptions, size: str | None) -> Backbone:
    base = options.model.base
    if not size and base and not Path(base).expanduser().exists():
        named = [x for x in RELEASED_SIZES if re.search(rf"(?<![\d.]){re.escape(x)}", base, re.I)]
        if not named or "rwkv" not in base.lower():
            raise UserError(
                f"{base} is not on this machine, and its name does not give an RWKV model's size. "
                f"Download it, or name one with --size: {', '.join(RELEASED_SIZES)}."
            )
        size = named[0]
    if not size:
        if not (base or options.model.layers or options.model.width):
            raise UserError(
                f"Name the model with --model.base, or --size: {', '.join(RELEASED_SIZES)}."
            )
        with torch.device("cpu" if base else "meta"):
            return build_backbone(options.model)
    if (size := size.upper().removesuffix("B") + "B") not in RELEASED_SIZES:
        raise UserError(f"--size takes {', '.join(RELEASED_SIZES)}, and not {size}.")
    layers, width, ranks = RELEASED_SIZES[size]
    shape = Architecture.new(65536, 7, layers, width)
    with torch.device("meta"):
        model = RWKV(replace(shape, ranks=dict(zip("wavg", ranks, strict=True))))
    model.use_tokenizer(WorldTokenizer())
    return model


def _trainer_without_devices(options: RunOptions) -> TrainerSetup:
    """Builds a Trainer on the CPU with the run's strategy, precision and number of ranks."""
    devices = options.trainer.devices
    count = (
        len(devices) if isinstance(devices, list) else 1 if devices == "auto" else max(devices, 1)
    )
    trainer = replace(options.trainer, accelerator="cpu", devices=count)
    return build_trainer(trainer, options.optim.name in FUSED_BACKWARD_OPTIMIZERS, None)


def _record_tokens(options: RunOptions) -> int:
    """Returns the size of a record at the length limit: a group of replies, or else a pair."""
    length = options.data.max_length or UNCUT_MAX_LENGTH
    if not isinstance(options, OnlineRunOptions):
        return length * (2 if hasattr(options, "rm") or hasattr(options, "dpo") else 1)
    replies = options.algorithm_options.samples * options.sampling.token_limit()
    return (options.max_prompt_tokens or length) + replies
