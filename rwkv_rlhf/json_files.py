"""Reads the JSON files that describe models, checkpoints and strategies."""

import json
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, first_line


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file. Raises UserError if there is none."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def check_format(path: Path, found: object, newest: int) -> None:
    """Raises UserError for a version that this release cannot read."""
    if found not in range(1, newest + 1):
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {newest}. "
            "Upgrade rwkv_rlhf."
        )
