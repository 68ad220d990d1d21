import re
import shlex

import pytest

from rwkv_rlhf.cli.commands import COMMANDS
from rwkv_rlhf.cli.parsing import _types, with_files
from tests.helpers import ROOT, tiny_reward_model, tiny_rwkv

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONS = {name for command in COMMANDS.values() for name, _ in _types(command.options)}

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_reward_model().save_pretrained("runs/rm/final")
    tiny_rwkv().save_pretrained("runs/sft/final")
    exec("\n".join(blocks(page, "python")), {})


def test_the_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(blocks(page, "bash")).replace("\\\n", " ")
    for name, rest in re.findall(r"(?:rwkv-rlhf |train_)(\w+)(?:\.py)?(.*)", text):
        arguments = shlex.split(rest, comments=True)
        COMMANDS[name].parse(with_files(arguments) if name == "data" else arguments)


def test_options_and_links_exist(page):
    text, groups = page.read_text(), "|".join({name.partition(".")[0] for name in OPTIONS})
    named = set(re.findall(rf"(?:`|--)((?:{groups})\.[a-z_]+)[` ]", text))
    files = {"model.safetensors", "adapter.json", "checkpoint.json", "tokenizer.json", "rm.trace"}
    assert named - OPTIONS - files == set()
    links = re.findall(r"\]\(([^)#]+)", text)
    assert [each for each in links if not (page.parent / each).exists()] == []
