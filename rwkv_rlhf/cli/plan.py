"""The `rwkv-rlhf plan` command, which says whether a run fits on a GPU."""

from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.methods.plan import Plan, Planner
from rwkv_rlhf.options.commands import PlanOptions
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.setup.trainer import quiet_libraries

_GIB = 2**30


@quiet_libraries()
def plan(method_name: str, options: PlanOptions, run_options: RunOptions) -> None:
    """Prints where the run's memory goes and, if it does not fit, the changes that would help."""
    planner = Planner(method_name, run_options, options.size, round(options.memory * _GIB))
    found = planner.plan()
    changes = None if found.fits else planner.fewest_changes()
    if options.json:
        print(to_json(_as_json(found, options) | {"changes": changes}))
        return
    console.out.print(f"Calculated for {method_name} on {found.model}:")
    rows = [(name.capitalize(), f"{size / _GIB:.2f}") for name, size in found.parts.items()]
    console.out.print(
        console.table(("Part", "GiB"), [*rows, ("Total", f"{found.total / _GIB:.2f}")])
    )
    checkpointing = "with" if found.activation_checkpointing else "without"
    lines = [
        f"The activations are those of a pass of {found.tokens:,} tokens, {checkpointing} "
        "activation checkpointing.",
        *found.assumptions,
        f"It {'fits' if found.fits else 'does not fit'}: {found.usable / _GIB:.1f} of the "
        f"{options.memory:g} GiB are usable.",
    ]
    if found.fits and found.max_tokens > found.tokens:
        lines.append(
            f"The run would use the spare memory for passes of {found.max_tokens:,} tokens."
        )
    elif changes:
        flags = " ".join(f"--{name} {str(x).lower()}" for name, x in changes.items())
        lines.append(f"It would take {planner.plan(changes).total / _GIB:.1f} GiB with: {flags}")
    elif not found.fits:
        lines.append("No change of options makes it fit. Use a smaller model, or several GPUs.")
    for line in lines:
        console.out.print(line, soft_wrap=True)


def _as_json(found: Plan, options: PlanOptions) -> dict[str, Any]:
    return {
        "fits": found.fits,
        "total_gib": found.total / _GIB,
        "parts": {name.replace(" ", "_"): size / _GIB for name, size in found.parts.items()},
        "memory_gib": options.memory,
        "usable_gib": found.usable / _GIB,
        "tokens": found.tokens,
        "max_tokens": found.max_tokens,
        "activation_checkpointing": found.activation_checkpointing,
        "assumptions": found.assumptions,
    }
