"""What release 1 offered still works, and what it stored still opens."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_interface_the_models_and_the_checkpoints_hold(fixtures):
    check = [sys.executable, fixtures / "release-1/check.py"]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
