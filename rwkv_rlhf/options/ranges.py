"""The numbers that an option may take."""

import math
from dataclasses import field, fields, is_dataclass
from typing import Any

from rwkv_rlhf.errors import UserError


def ranged(default: Any, low: float, high: float = math.inf, *, exclusive: bool = False) -> Any:
    """A field whose numbers `check_ranges` holds to [low, high], or to (low, high]."""
    return field(default=default, metadata={"range": (low, high, exclusive)})


def check_ranges(options: Any, prefix: str = "") -> None:
    """Raises UserError for the first option that is out of its range."""
    for option in fields(options):
        name, value = prefix + option.name, getattr(options, option.name)
        if is_dataclass(value):
            check_ranges(value, f"{name}.")
        elif "range" in option.metadata and value is not None:
            low, high, exclusive = option.metadata["range"]
            for number in value if isinstance(value, tuple | list) else [value]:
                if not (math.isfinite(number) and low <= number <= high) or (
                    exclusive and number == low
                ):
                    lower = f"above {low}" if exclusive else f"at least {low}"
                    upper = f" and at most {high}" if high < math.inf else ""
                    raise UserError(f"{name} must be {lower}{upper}, and is {value}.")
