import re

import pytest
from huggingface_hub import ModelCard

from rwkv_rlhf.training.checkpoints.model_card import _hub_ids
from tests.helpers import run, summary


@pytest.mark.parametrize("command", ["sft", "rm"])
def test_the_card_has_the_runs_facts_and_its_code_runs(command, request, tmp_path):
    options = request.getfixturevalue(command) | {"trainer.max_steps": 2}
    options["data.train"] = options["data.train"].rename(tmp_path / "my`<b>data.jsonl")
    run(command, options)
    run(command, options | {"overwrite": True})  # so the card counts as ours
    card = ModelCard.load(options["output_dir"] / "final/README.md")
    assert command in card.data.tags and not card.data.base_model
    assert "`base.pth`" in card.text and "`my_<b>data.jsonl`: 21 records" in card.text
    assert f"| `val/loss` | {summary(options['output_dir'])['val/loss']:.4g} |" in card.text
    assert str(tmp_path) not in card.content
    exec(
        re.search(r"```python\n(.*)```", card.text, re.DOTALL)[1],
        {"folder": options["output_dir"] / "final"},
    )


def test_only_hub_ids_go_into_its_metadata():
    sources = ["owner/repo@v1/model.pth", "owner/data#train", "/data/a.csv", "bundled:demo/x.jsonl"]
    assert _hub_ids(sources) == ["owner/repo", "owner/data"]
