"""Reads the JSON files that describe models, checkpoints and strategies."""

import json
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, first_line


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file. Raises UserError if there is none."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value
