import peft
import pytest
import torch

from rwkv_rlhf import RWKV, RewardModel
from rwkv_rlhf.cli import main
from tests import oracles
from tests.helpers import (
    assert_same_weights,
    final_weights,
    flags,
    metrics,
    run,
    saved,
    tiny_rwkv,
    trained,
)

LORA = {"adapter.kind": "lora", "adapter.rank": 2, "adapter.alpha": 4}
TOKENS = torch.arange(20)[None] * 7


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "kind", "strategy"),
    [
        ("rm", "lora", "ddp"),
        ("rm", "lora", "deepspeed_stage_1"),
        ("ppo", "lora", "fsdp"),
        ("ppo", "lora", "json"),
        *(("sft", "state", strategy) for strategy in ("fsdp", "ddp", "deepspeed_stage_1", "json")),
    ],
    indirect=["method"],
)
def test_two_ranks_equal_one_process(method, two_ranks, equal_and_resumable, strategy, kind):
    command, options = method
    options |= LORA | {"adapter.kind": kind, "model.activation_checkpointing": True}
    equal_and_resumable(command, options, two_ranks(strategy), atol=5e-5)


def test_lora_is_merged_and_peft_reads_the_adapter(sft):
    live = trained("sft", sft | LORA | {"adapter.targets": '["att.key", "value"]'}).model
    final, base = sft["output_dir"] / "final", RWKV.from_pretrained(sft["model.base"])
    merged = RWKV.from_pretrained(final)
    changed = {x[9:] for x, y in base.state_dict().items() if not y.equal(merged.state_dict()[x])}
    assert changed == {"att.key.weight", "att.value.weight", "ffn.value.weight"}
    close(merged(TOKENS), live(TOKENS))
    close(peft.PeftModel.from_pretrained(base, final / "adapter")(TOKENS), live(TOKENS))


def test_a_reward_model_keeps_its_head_and_embeddings_trainable_and_goes_on(rm, tmp_path):
    live = trained("rm", rm | LORA).model
    trainable = {
        name for name, x in live.named_parameters() if x.requires_grad and "lora_" not in name
    }
    assert trainable == {"prompt_embed", "response_embed", "pred_reward.weight"}
    final = rm["output_dir"] / "final"
    close(RewardModel.from_pretrained(final).score("a", ["b"]), live.score("a", ["b"]))
    again = {
        "adapter.path": final / "adapter",
        "trainer.max_steps": 0,
        "output_dir": tmp_path / "on",
    }
    run("rm", rm | again)
    assert_same_weights(tmp_path / "on", rm["output_dir"])


@pytest.mark.parametrize("start", ["base", "merged", "continued", "state"])
def test_the_reference_of_ppo_is_where_it_started_with_no_second_copy(sft, ppo, tmp_path, start):
    origin = ppo["model.base"]
    if start != "base":
        kind = {"adapter.kind": "state" if start == "state" else "lora"}
        run("sft", sft | LORA | kind | {"output_dir": tmp_path / "sft"})
        origin = tmp_path / "sft/final"
        ppo |= {"adapter.path": origin} if start == "continued" else {"model.base": origin} | kind
    module = trained("ppo", LORA | ppo)
    assert [name for name, _ in module.named_children()] == ["model", "critic"]
    kl = metrics(ppo["output_dir"], "train/kl")
    assert kl[0] == 0 and kl[-1] != 0
    with module.model.adapter.reference_mode():
        close(module.model(TOKENS), RWKV.from_pretrained(origin)(TOKENS))
    close(module.model(TOKENS), RWKV.from_pretrained(ppo["output_dir"] / "final")(TOKENS))


def test_a_tuned_state_is_all_that_changes_and_the_rwkv_package_uses_it(sft, tmp_path):
    live = trained("sft", sft | {"adapter.kind": "state", "optim.lr": 0.3}).model
    base, final = RWKV.from_pretrained(sft["model.base"]), final_weights(sft["output_dir"])
    assert all(torch.equal(final.pop(name), x) for name, x in base.state_dict().items())
    assert set(final) == {"blocks.0.att.time_state", "blocks.1.att.time_state"}
    assert (live(TOKENS) - base(TOKENS)).abs().max() > 0.1

    main(["export", f"--model={sft['output_dir']}/final", f"--to={tmp_path}/tuned.pth"])
    model = oracles.rwkv_package(tmp_path / "tuned.pth", 7)
    state = model.generate_zero_state()
    for name, x in torch.load(tmp_path / "tuned-state.pth").items():
        state[3 * int(name.split(".")[1]) + 1] = x
    close(model.forward(TOKENS[0].tolist(), state, full_output=True)[0], live(TOKENS)[0])


def test_mistakes(sft, tmp_path, error_of):
    run("sft", sft | LORA | {"output_dir": tmp_path / "first"})
    first = tmp_path / "first/final"
    mistakes = {
        "another model.base": {"model.base": first, "adapter.path": first},
        "is not an adapter": {"adapter.path": tmp_path},
        "Choose from: att.key": LORA | {"adapter.targets": "q_proj"},
        "needs a trained model": LORA | {"model.base": None},
        "special_tokens": LORA | {"model.special_tokens": "<x>"},
        "RWKV-5 or later": {
            "adapter.kind": "state",
            "model.base": saved(tiny_rwkv(4), tmp_path / "4.pth"),
        },
    }
    for message, change in mistakes.items():
        assert message in error_of("sft", *flags(sft | change))
