"""One chat format through training, saving, resuming, exporting and `chat`."""

import io
import json
import shutil
import sys

import pytest
import torch
import transformers
import yaml

from rwkv_rlhf import RWKV, RewardModel, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.weighted import WeightedReward
from rwkv_rlhf.text import as_prompt
from tests.helpers import (
    TINY,
    answered,
    flags,
    metrics,
    run,
    saved,
    tiny_reward_model,
    tiny_rwkv,
    tiny_transformer,
    write_rows,
)
from tests.text.conversations import RWKV_LIKE, assistant, call, result, user

ONE_STEP = {"trainer.max_steps": 1, "data.val": None, "data.val_fraction": 0}


def stored_data_options(options):
    return yaml.safe_load((options["output_dir"] / "config.yaml").read_text())["data"]


@pytest.mark.slow
def test_a_tiny_model_learns_reasoning_and_a_tool_call_and_stops(tmp_path, capsys, monkeypatch):
    tools = [{"name": "weigh", "parameters": {"type": "object", "properties": {"fruit": {}}}}]
    messages = [user("Fig?"), call("fig", thinking="Ask."), result("50"), assistant("Light.")]
    messages += [user("Why?"), assistant("Small.\n\nSweet.", reasoning_content="Hm.")]
    options = TINY | {"model.width": 64, "model.head_size": 32, "optim.lr": 0.01}
    options |= {"trainer.max_steps": 150, "data.val_fraction": 0, "output_dir": tmp_path / "run"}
    options |= {"data.drop_earlier_reasoning": True, "data.cache_dir": tmp_path / "cache"}
    final = train("sft", options=options, train_data=[{"messages": messages, "tools": tools}]).final
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    for thinking in ([], ["--sampling.thinking"]):
        lines = "Fig?\n" if thinking else "Fig?\n/tool 50\nWhy?\n"
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        capsys.readouterr()
        arguments = [f"--model={final}", f"--tools.definitions={tmp_path}/tools.json", *thinking]
        main(["chat", *arguments, "--sampling.temperature=0"])
        assert capsys.readouterr().out == (
            '<think>\nAsk.\n</think>\n```json\n{"name":"weigh","arguments":{"fruit":"fig"}}\n```\n'
        ) + ("" if thinking else "Light.\n<think>\nHm.\n</think>\nSmall.\n\nSweet.\n")


def test_a_world_base_chats_and_a_stored_run_keeps_its_own_format(sft, tmp_path):
    rows = [{"prompt": "Say ", "completion": "it"}] * 2
    sft |= ONE_STEP | {"data.train": write_rows(tmp_path / "rows.jsonl", rows)}
    sft |= {"model.base": saved(tiny_rwkv(vocab_size=65536, layers=1), tmp_path / "world.pth")}
    run("sft", sft | {"output_dir": tmp_path / "new"})
    chosen = stored_data_options({"output_dir": tmp_path / "new"})
    assert (chosen["template"], chosen["template_version"]) == ("chat", 2)

    run("sft", sft | {"data.template": "plain", "data.template_version": 1})
    alone = shutil.copytree(sft["output_dir"] / "checkpoints/step-000001", tmp_path / "alone")
    later = sft | {"resume": alone, "output_dir": tmp_path / "later", "trainer.max_steps": 2}
    run("sft", later)
    kept = stored_data_options(later)
    assert (kept["template"], kept["template_version"]) == ("plain", 1)
    assert RWKV.from_pretrained(tmp_path / "later/final").chat_format.version == 1


def test_forks_give_the_loss_of_each_turn_trained_by_itself(sft, tmp_path):
    first = [user("Which fruit is the sweetest?"), assistant("A fig.", thinking="Not a lime.")]
    second = [first[0], assistant("A fig.", loss=False), user("Why?"), assistant("Sugar.")]
    files = {
        "forked": [{"messages": [*first, *second[2:]]}],
        "apart": [
            {"messages": [*first, user("Why?"), assistant("", loss=False)]},
            {"messages": second},
        ],
    }
    losses = {}
    for name, rows in files.items():
        own = {
            "data.train": write_rows(tmp_path / f"{name}.jsonl", rows),
            "output_dir": tmp_path / name,
        }
        (tmp_path / "t.jinja").write_text(CHAT_ML_DELETING)
        run("sft", sft | ONE_STEP | own | {"data.chat_template": tmp_path / "t.jinja"})
        losses[name] = metrics(tmp_path / name, "train/loss") + metrics(
            tmp_path / name, "train/grad_norm"
        )
    assert losses["forked"] == pytest.approx(losses["apart"], rel=1e-4)


CHAT_ML_DELETING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] | trim }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def test_a_users_template_and_the_generation_config_survive_training_and_export(sft, tmp_path):
    tiny_rwkv(4).save_pretrained(base := tmp_path / "base")
    generation = {"eos_token_id": [0, 7], "temperature": 0.6}
    (base / "generation_config.json").write_text(json.dumps(generation))
    (template := tmp_path / "mine.jinja").write_text(RWKV_LIKE)
    run("sft", sft | ONE_STEP | {"model.base": base, "data.chat_template": template})
    template.unlink()
    final, exported = sft["output_dir"] / "final", tmp_path / "exported"
    main(["export", f"--model={final}", f"--to={exported}", "--layout=transformers"])
    for folder in (final, exported):
        assert (folder / "chat_template.jinja").read_text() == RWKV_LIKE
        assert json.loads((folder / "generation_config.json").read_text()) == generation
        chat_format = RWKV.from_pretrained(folder).chat_format
        assert chat_format.stop_tokens == {0, 7} and chat_format.stop_strings == ["\n\nUser:"]
        assert bytes(chat_format.encode_prompt("a\n\nb", True)) == b"\0User: a\n\nb\n\nAssistant:"


def test_transformers_reads_them_back(sft, tmp_path):
    tiny_transformer(base := tmp_path / "hf")
    transformers.GenerationConfig(eos_token_id=[257, 5]).save_pretrained(base)
    (template := tmp_path / "mine.jinja").write_text(CHAT_ML_DELETING)
    run("sft", sft | ONE_STEP | {"model.base": base, "data.chat_template": template})
    final = sft["output_dir"] / "final"
    assert transformers.GenerationConfig.from_pretrained(final).eos_token_id == [257, 5]
    theirs = transformers.AutoTokenizer.from_pretrained(final).apply_chat_template(
        [user("q")], add_generation_prompt=True, return_dict=False
    )
    assert load_backbone_mmap(final).chat_format.encode_prompt("q", True) == theirs


@pytest.mark.parametrize(
    ("source", "message"),
    [("{% if %}", "refuses it"), ("Hello.", "is not a chat template"), (None, "No such file")],
)
def test_a_bad_template_is_refused_at_once(sft, tmp_path, error_of, source, message):
    if source:
        (tmp_path / "bad.jinja").write_text(source)
    assert message in error_of("sft", *flags(sft | {"data.chat_template": tmp_path / "bad.jinja"}))


@pytest.mark.parametrize(
    ("prompt", "thinking", "start"),
    [("q", True, "<think"), ([user("q"), assistant("It is")], None, "It is")],
)
def test_a_reward_function_gets_the_whole_reply(grpo, prompt, thinking, start):
    seen = []

    def reward(completions):
        seen.extend(x if isinstance(x, str) else x[0]["content"] for x in completions)
        return [0.0] * len(completions)

    options = grpo | ONE_STEP | {"data.template": "chat", "sampling.thinking": thinking}
    del options["data.train"], options["reward.function"]
    final = train(
        "grpo", options=options, train_data=[{"prompt": prompt}], reward_functions=[reward]
    ).final
    assert all(text.startswith(start) for text in seen) and max(map(len, seen)) > len(start)
    assert RWKV.from_pretrained(final).chat_format.thinking is thinking


@pytest.mark.parametrize(
    ("strip", "shown"), [(False, ["<think>t</think>a", "<think>t"]), (True, ["a", ""])]
)
def test_a_reward_model_sees_the_reply_once_or_the_answer_alone(tmp_path, strip, shown):
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    options = RewardOptions(model=[str(tmp_path / "rm")], normalize=False, strip_reasoning=strip)
    reward = WeightedReward(options, [])
    reward.to(torch.device("cpu"), torch.float32)
    record = Record(as_prompt([user("q"), assistant("<think")]), ())
    found = reward([answered(record, [Reply("<think>t</think>a"), Reply("<think>t")])]).tolist()
    expected = RewardModel.from_pretrained(tmp_path / "rm").score([user("q")], shown)
    assert found == pytest.approx(expected.tolist(), abs=1e-5)
