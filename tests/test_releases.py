"""What each release documented still works, and what it stored still opens."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("release", ["release-1", "release-2"])
def test_the_interface_the_models_and_the_checkpoints_hold(fixtures, release):
    check = [sys.executable, fixtures / release / "check.py"]
    root = Path(__file__).parents[1]  # where the check finds CHANGELOG.md
    result = subprocess.run(check, capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
