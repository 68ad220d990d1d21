import io
import json
import os
import subprocess
import sys

import httpx2
import pytest
import torch

from rwkv_rlhf import Policy, RewardConfig, RewardModel
from rwkv_rlhf.cli import main
from rwkv_rlhf.console import escape_controls
from rwkv_rlhf.models.rwkv.weight_names import REWARD_KEYS
from rwkv_rlhf.models.vision import pixels
from tests.helpers import final_weights, flags, metrics, noised, run, tiny_transformer, write_rows
from tests.images.helpers import VISION, every_mode, picture, shown, tiny_encoder, uri, with_vision
from tests.serve.helpers import served
from tests.training.test_long_records import SGD, assert_equal_in_chunks


@pytest.fixture
def data(tmp_path):
    """Most rows have no image, so a rank's micro-batch often has none. Some have two."""
    names, rows = every_mode(tmp_path), []
    for number in range(21):
        images = [names[number // 3 % 6], uri(number)][: (1 + number % 2) * (number % 3 == 0)]
        rows.append(
            {"prompt": f"Say {number}.", "chosen": "yes", "rejected": "no", "images": images}
        )
    path = write_rows(tmp_path / "pictures.jsonl", rows)
    return {"data.train": path, "data.val": write_rows(tmp_path / "few.jsonl", rows[:4])}


@pytest.fixture
def options_of(request, data, tmp_path):
    def options(command):
        own = request.getfixturevalue({"kto": "dpo", "distill": "common"}.get(command, command))
        own = own | data | VISION | {"trainer.max_steps": 5}
        if command in ("ppo", "grpo", "distill"):
            own |= {"trainer.max_steps": 2, "sampling.max_new_tokens": 4}
        if command == "distill":
            with_vision().save_pretrained(tmp_path / "teacher")
            own["distill.teacher"] = tmp_path / "teacher"
        if command == "ppo":  # whose critic is then a copy of this
            noised(RewardModel(RewardConfig(), with_vision()), 0.01).save_pretrained(
                tmp_path / "rm"
            )
            own |= {"reward.model": tmp_path / "rm", "ppo.epochs": 1}
        return own

    return options


def test_images_that_lie_across_cuts_get_the_gradient_of_one_pass(options_of):
    assert_equal_in_chunks("rm", options_of("rm") | SGD | {"model.trainable": "all"})


def changed_parts(options):
    run("sft", options | {"trainer.max_steps": 0, "output_dir": options["output_dir"] / "start"})
    run("sft", options | {"output_dir": options["output_dir"] / "end"})
    start, end = (final_weights(options["output_dir"] / name) for name in ("start", "end"))
    names = (name for name in start if not torch.equal(start[name], end[name]))
    return {name.split(".")[1] if name.startswith("vision") else "language" for name in names}


@pytest.mark.parametrize("command", ["rm", "dpo", "kto", "ppo", "grpo", "distill"])
def test_each_method_trains_the_projector(command, options_of, tmp_path):
    options = options_of(command) | {
        "data.train": tmp_path / "few.jsonl",
        "model.trainable": "projector",
    }
    run(command, options)
    assert min(metrics(options["output_dir"], "train/grad_norm")) > 0
    run(command, options | {"trainer.max_steps": 0, "output_dir": tmp_path / "start"})
    start, end = final_weights(tmp_path / "start"), final_weights(options["output_dir"])
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert {name for name in start if "projector" in name} == changed - set(REWARD_KEYS)


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        ("projector", {"projector"}),
        (None, {"projector", "language"}),
        ("all", {"projector", "language", "encoder"}),
    ],
)
def test_only_what_is_trainable_changes(options_of, tmp_path, trainable, expected):
    tiny_encoder(tmp_path / "encoder", "dinov2")
    options = options_of("sft") | {"model.vision": tmp_path / "encoder", "trainer.max_steps": 2}
    assert changed_parts(options | {"model.trainable": trainable, "data.batch_size": 9}) == expected


def test_lora_on_a_transformer_leaves_its_vision_alone(options_of, tmp_path, error_of):
    tiny_transformer(tmp_path / "text")
    tiny_encoder(tmp_path / "encoder", "clip")  # whose layers have the language model's names
    options = options_of("sft") | {"model.base": tmp_path / "text", "trainer.max_steps": 2}
    first = options | {"model.vision": tmp_path / "encoder", "output_dir": tmp_path / "first"}
    assert "Train that first" in error_of("sft", *flags(first | {"adapter.kind": "lora"}))
    run("sft", first)
    second = {"model.base": tmp_path / "first/final", "model.vision": None, "adapter.kind": "lora"}
    assert changed_parts(options | second) == {"language"}


@pytest.mark.parametrize(
    ("command", "strategy", "encoder", "more"),
    [
        ("sft", "deepspeed_stage_2", "siglip", {"model.trainable": "all"}),
        ("sft", "ddp", "dinov2", {"model.trainable": "all"}),
        ("rm", "fsdp", "dinov2", {}),
        ("dpo", "json", "siglip", {"model.trainable": "all"}),
        ("kto", "deepspeed_stage_2", None, {"model.trainable": "projector"}),
        ("ppo", "json", None, {"generation.copy_weights": False}),
        ("grpo", "fsdp", None, {"model.trainable": "projector"}),
    ],
)
def test_two_ranks_equal_one_and_resume(
    options_of, two_ranks, equal_and_resumable, tmp_path, command, strategy, encoder, more
):
    options = options_of(command) | more
    if encoder:
        tiny_encoder(tmp_path / "encoder", encoder)
        options["model.vision"] = tmp_path / "encoder"
    equal_and_resumable(
        command,
        options,
        two_ranks(strategy),
        atol=5e-5,
        trains_text=more.get("model.trainable") != "projector",
    )


def test_the_next_steps_images_are_loaded_ahead(options_of, monkeypatch):
    load, missed = pixels.Preprocessing.load, []

    def counted(self, images, device):
        missed.extend(x for x in images if (x.digest, 24) not in pixels._loader()._cached)
        return load(self, images, device)

    monkeypatch.setattr(pixels.Preprocessing, "load", counted)
    run("sft", options_of("sft") | {"model.image_size": 24, "data.val": [], "data.val_fraction": 0})
    assert not missed and any(size == 24 for _, size in pixels._loader()._cached)


def test_the_commands_see_images(options_of, tmp_path, capsys, monkeypatch):
    with_vision().save_pretrained(policy := tmp_path / "policy")
    (reward := noised(RewardModel(RewardConfig(), with_vision()))).save_pretrained(tmp_path / "rm")
    sampling = {"sampling.max_new_tokens": 4, "sampling.stop_tokens": list(range(128, 256))}
    output, few = tmp_path / "elsewhere/replies.jsonl", tmp_path / "few.jsonl"
    options = {"model": policy, "data": few, "to": output, "samples": 3}
    run("generate", options | sampling | {"reward.model": tmp_path / "rm"})
    row = json.loads(output.read_text().splitlines()[0])
    expected = reward.score(row["generation_prompt"], row["responses"])
    assert row["scores"] == pytest.approx(expected.tolist(), abs=1e-5)
    assert abs(expected - reward.score(shown(9, row["prompt"]), row["responses"])).max() > 1e-4
    run("rm", options_of("rm") | {"data.train": output, "trainer.max_steps": 1})

    capsys.readouterr()
    picture(0).save(tmp_path / "0.png")
    given = {"model": tmp_path / "rm", "json": True}
    run("score", given | {"prompt": "q", "image": tmp_path / "0.png", "response": "a"})
    found = json.loads(capsys.readouterr().out)["scores"]
    assert found == pytest.approx(reward.score(shown(0, "q"), "a").tolist(), abs=1e-5)
    run("eval", given | {"data": few, "report": None})
    assert json.loads(capsys.readouterr().out)["records"] == 4
    run(
        "eval",
        given | sampling | {"data": few, "report": None, "policy": policy, "baseline": policy},
    )
    main(["data", str(few)])
    assert "<image>Say 0." in capsys.readouterr().out

    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"/image absent.png\n/image {tmp_path}/0.png\nq\n")
    )
    run("chat", {"model": policy, "sampling.temperature": 0, "sampling.max_new_tokens": 9})
    ((reply,),) = Policy.from_pretrained(policy).generate(
        [shown(0, "q")], temperature=0, max_new_tokens=9
    )
    printed = capsys.readouterr()
    assert "is missing" in printed.err and escape_controls(reply.text) in printed.out


def test_a_server_takes_data_uris_and_opens_no_path(options_of, tmp_path):
    options = options_of("ppo") | {"ppo.critic": "head", "reward.function": []}
    with_vision().save_pretrained(tmp_path / "policy")
    by_path = [{"role": "user", "content": "q", "images": [str(tmp_path / "grey.png")]}]
    with served(tmp_path / "rm") as url:
        answer = httpx2.post(f"{url}/score", json={"prompt": by_path, "responses": ["a"]})
        assert answer.status_code == 422 and "data URI" in answer.text
        remote = {"reward.model": [], "reward.url": f"{url}/get_reward"}
        run("ppo", options | remote | {"output_dir": tmp_path / "remote"})
    run("ppo", options)
    scores = (
        metrics(folder, "train/score") for folder in (tmp_path / "remote", options["output_dir"])
    )
    assert next(scores) == pytest.approx(next(scores), abs=1e-4)

    def ask(source):
        parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "q"}]
        body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 9}
        return httpx2.post(f"{url}/v1/chat/completions", json=body)

    ((reply,),) = Policy.from_pretrained(tmp_path / "policy").generate(
        [shown(0, "q")], temperature=0, max_new_tokens=9
    )
    with served(tmp_path / "policy") as url:
        for source in (str(tmp_path / "grey.png"), f"{url}/health", uri(0)[:-40]):
            assert ask(source).status_code == 400
        assert ask(uri(0)).json()["choices"][0]["message"]["content"] == reply.text


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("RWKV_RLHF_DOWNLOAD"), reason="it downloads DINOv2")
def test_a_released_encoder_trains(options_of):
    options = options_of("sft") | {"model.vision": "facebook/dinov2-small", "model.image_size": 56}
    options |= {"model.trainable": "all", "optim.lr": 1e-3, "trainer.max_steps": 6}
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    subprocess.run(
        [sys.executable, "-m", "rwkv_rlhf", "sft", *flags(options)], env=online, check=True
    )
    losses = metrics(options["output_dir"], "train/loss")
    assert losses[-1] < losses[0]
