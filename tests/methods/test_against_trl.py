"""Real TRL trainers, on the same Hugging Face model and the same rows."""

import os

import datasets
import huggingface_hub
import pytest
import torch
import transformers
import trl

from rwkv_rlhf import RewardModel
from rwkv_rlhf.objectives.grpo import group_advantages
from tests.helpers import (
    demo_rows,
    metrics,
    run,
    summary,
    tiny_reward_model,
    tiny_transformer,
    write_rows,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": x}]
        for name, x in row.items()
    }
    for row in demo_rows("pairs", 4)
]


@pytest.fixture
def settings(tmp_path):
    return {
        "output_dir": str(tmp_path / "trl"),
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }


@pytest.fixture
def ours(common, tmp_path):
    tiny_transformer(tmp_path / "base", tie_word_embeddings=False)
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    return common | {"model.base": tmp_path / "base", "data.train": data, "data.val": data}


def their_loss(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    return trainer.compute_loss(trainer.model.eval(), batch).item()


def reward_losses_agree(options, settings):
    """After a step, so that the weights are trained ones. TRL has no embeddings for the kinds."""
    run("rm", options | {"trainer.max_steps": 1})
    model = RewardModel.from_pretrained(final := options["output_dir"] / "final")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
        options["model.base"], num_labels=1, dtype=torch.float32
    )
    theirs.model.load_state_dict(model.rwkv.model.state_dict())
    theirs.score.load_state_dict(model.pred_reward.state_dict())
    model.prompt_embed.data.zero_(), model.response_embed.data.zero_()
    model.save_pretrained(final)

    again = options["output_dir"].with_name("again")
    run(
        "rm",
        options
        | {"model.base": final, "trainer.max_steps": 0, "rm.centering": 0.1, "output_dir": again},
    )
    config = trl.RewardConfig(**settings, center_rewards_coefficient=0.1)
    trainer = trl.RewardTrainer(theirs, config, train_dataset=datasets.Dataset.from_list(ROWS))
    assert summary(again)["val/loss"] == pytest.approx(their_loss(trainer), abs=1e-4)


def test_the_reward_loss(ours, settings):
    reward_losses_agree(ours, settings)


@pytest.mark.slow
def test_the_reward_loss_of_a_released_model(ours, settings, monkeypatch):
    if not os.environ.get("RWKV_RLHF_DOWNLOAD"):
        pytest.skip(f"RWKV_RLHF_DOWNLOAD does not allow fetching {SMOL}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    reward_losses_agree(ours | {"model.base": SMOL, "optim.lr": 1e-5}, settings)


# Our options, and TRL's.
DPO_LOSSES = {
    "dpo": ({}, {"loss_type": ["sigmoid"]}),
    "ipo": ({"dpo.loss": "ipo"}, {"loss_type": ["ipo"]}),
    "robust": (
        {"dpo.loss": "robust", "dpo.label_smoothing": 0.2},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
    ),
    "sft": (  # TRL has all four rows in one batch
        {"dpo.sft_coef": 0.7, "data.batch_size": 3},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.7]},
    ),
}


@pytest.mark.parametrize(("options", "theirs"), DPO_LOSSES.values(), ids=DPO_LOSSES)
def test_the_dpo_losses(ours, settings, tmp_path, options, theirs):
    """As plain text, where TRL too ends a response with the end token and nothing more."""
    rows = demo_rows("pairs", 4)
    data = write_rows(tmp_path / "plain.jsonl", rows)
    ours |= {"data.train": data, "data.val": data, "data.template": "plain", "optim.lr": 1e-3}
    run("dpo", ours | options | {"dpo.beta": 0.3, "trainer.max_steps": 2})
    sources = (ours["output_dir"] / "final", ours["model.base"])
    policy, reference = map(transformers.AutoModelForCausalLM.from_pretrained, sources)
    config = trl.DPOConfig(**settings, beta=0.3, **theirs)
    trainer = trl.DPOTrainer(
        policy, reference, config, train_dataset=datasets.Dataset.from_list(rows)
    )
    loss = summary(ours["output_dir"])["val/loss"]
    assert loss == pytest.approx(their_loss(trainer), abs=1e-4)
    assert loss < metrics(ours["output_dir"], "train/loss")[0] - 0.01


@pytest.fixture
def their_grpo(ours, settings):
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6}
    config = trl.GRPOConfig(
        **settings, **sizes, beta=0.3, max_steps=2, logging_steps=1, save_strategy="no"
    )
    prompts = datasets.Dataset.from_list([{"prompt": row["prompt"]} for row in ROWS])
    model = tiny_reward_model()
    return model, trl.GRPOTrainer(
        str(ours["model.base"]), model.as_reward_function(), config, prompts
    )


def test_a_reward_model_serves_trls_grpo_and_our_advantages_equal_its(their_grpo):
    model, trainer = their_grpo
    trainer.train()
    assert "rewards/reward_model/mean" in trainer.state.log_history[0]
    logs = trainer._logs
    scores = torch.tensor(list(logs["rewards"]["reward_model"]))
    assert scores.std() > 0
    advantages = group_advantages(scores.view(-1, 4)).flatten()
    assert advantages.tolist() == pytest.approx(list(logs["advantages"]), abs=1e-4)
    replies = [[{"role": "assistant", "content": x}] for x in "ab"]
    found = model.as_reward_function()(
        prompts=[ROWS[0]["prompt"]] * 2, completions=replies, other=[]
    )
    assert found == model.score(ROWS[0]["prompt"], replies).tolist()
