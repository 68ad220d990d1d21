"""Reads the JSON files that describe models and checkpoints, and writes strict JSON."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, first_line


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. Raises UserError if it is unreadable or not an object."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def to_json(value: object, **options: Any) -> str:
    """Serialises a value as strict JSON, in which NaN and infinity become null."""

    def finite(item: object) -> object:
        if isinstance(item, Mapping):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), default=str, **options)


def check_format(path: Path, found: object, newest: int) -> None:
    """Raises UserError unless a file's format version, `found`, is between 1 and `newest`."""
    if found not in range(1, newest + 1):
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {newest}. "
            "Upgrade rwkv_rlhf."
        )
