"""Each tutorial runs as it is written, and prints what it shows."""

import os
import re
import socket
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers import ROOT, summary
from tests.test_docs import blocks

pytestmark = pytest.mark.slow


def without_numbers(text):
    return re.sub(r" +", " ", re.sub(r"-?\d[\d.,]*", "0", text))


def run_tutorial(command, page, folder):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "COLUMNS": "120", "XDG_CACHE_HOME": f"{folder}/cache"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=folder, env=environment, timeout=1200, **output)
    assert done.returncode == 0, done.stdout
    shown = re.findall(r"^(`{3,})text\n(.*?)^\1$", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = [line for _, text in shown for line in text.splitlines()]
    printed = without_numbers(done.stdout)
    assert lines and [line for line in lines if without_numbers(line) not in printed] == []


def test_from_a_csv_to_a_served_and_exported_model(tmp_path):
    page = ROOT / "docs/tutorial.md"
    with socket.create_server(("127.0.0.1", 0)) as free:
        script = "".join(blocks(page, "bash")).replace("8000", f"{free.getsockname()[1]}")
    ends_its_server = "trap 'jobs -p | xargs -r kill' EXIT\n"
    run_tutorial(["bash", "-ec", ends_its_server + script + "wait"], page, tmp_path)
    assert summary(tmp_path / "runs/rm")["val/accuracy"] > 0.9
    assert summary(tmp_path / "runs/ppo")["val/score"] > 1.2
    assert (tmp_path / "shop.gguf").read_bytes().startswith(b"GGUF")


def test_reasoning_with_a_tool(tmp_path):
    page = ROOT / "docs/tutorial_tools.md"
    run_tutorial([sys.executable, "-c", "".join(blocks(page, "python"))], page, tmp_path)
    assert summary(tmp_path / "runs/stock/grpo")["val/score"] > 0.7


def test_a_reward_model_that_you_can_trust(tmp_path):
    page = ROOT / "docs/tutorial_reward_models.md"
    steps = re.findall(r"```(bash|python)\n(.*?)```", page.read_text(), re.DOTALL)
    script = "".join(x if kind == "bash" else f"python - <<'END'\n{x}END\n" for kind, x in steps)
    run_tutorial(["bash", "-ec", script], page, tmp_path)
    (loop,) = (text for _, text in steps if "train_forward" in text)
    assert len(loop.splitlines()) < 20
    before, after = ((tmp_path / x).read_text().lower() for x in ("noisy.csv", "clean.jsonl"))
    assert after.count("true") < 0.6 * before.count("true")  # the rows that were flipped
    assert summary(tmp_path / "runs/rm")["val/accuracy"] > 0.9
    assert "val/monitor/rm" in summary(tmp_path / "runs/ppo")
