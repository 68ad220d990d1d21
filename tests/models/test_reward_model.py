import copy
import json
import subprocess
import sys
from argparse import Namespace
from collections import Counter

import pytest
import torch
from pytorch_lightning import Trainer

from rwkv_rlhf import RWKV, RewardConfig, RewardModel, loss_function, packing
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.reward import scoring
from tests import oracles
from tests.helpers import ROOT, VERSIONS, saved, tiny_reward_model, tiny_rwkv


def padded_pairs():
    """Prompts of 4, 0 and 6 tokens. The last pair's sides are equal until one ends."""
    x_p, x_a = torch.randint(256, (2, 3, 12))
    x_a[0, :4], x_a[2] = x_p[0, :4], x_p[2]
    position, prompts = torch.arange(12), torch.tensor([[4], [0], [6]])
    ends = torch.tensor([[[12], [3], [9]], [[7], [12], [11]]])
    m_p, m_a = (position >= prompts).long() + (position >= ends).long()
    return x_p, x_a, m_p, m_a


def small_trainer(**options):
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(accelerator="cpu", logger=False, **quiet, **options)


def test_parameters_are_those_of_older_research_code():
    model = RewardModel(RewardConfig(), tiny_rwkv())
    own = {name: x for name, x in model.state_dict().items() if not name.startswith("rwkv.")}
    assert own.pop("pred_reward.weight").shape == (1, 16)
    kinds = ("prompt", "response", "padding")
    torch.testing.assert_close(own, {f"{kind}_embed": torch.zeros(16) for kind in kinds})


@pytest.mark.parametrize("padding", ["skip", "embed"])
def test_rewards_match_transformers(padding):
    model, (x, _, kinds, _) = tiny_reward_model(4, padding=padding), padded_pairs()
    theirs = oracles.transformers_v4(model.rwkv)[0].rwkv
    extra = torch.stack([model.prompt_embed, model.response_embed, model.padding_embed])[kinds]
    hidden = theirs(inputs_embeds=theirs.embeddings(x) + extra).last_hidden_state
    last = (kinds != 2).sum(1) - 1 if padding == "skip" else -1
    expected = hidden[torch.arange(3), last] @ model.pred_reward.weight[0]
    torch.testing.assert_close(model(x, prompt_mask=kinds), expected)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("padding", ["skip", "embed"])
def test_one_packed_pass_equals_separate_passes(monkeypatch, version, padding):
    monkeypatch.setattr(packing, "MIN_TOKENS_SAVED", 2)
    model, (x_p, x_a, m_p, m_a) = tiny_reward_model(version, padding=padding), padded_pairs()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    separate = model(x_p, prompt_mask=m_p), model(x_a, prompt_mask=m_a)
    expected = torch.autograd.grad(loss_function(*separate), trained)

    tokens = []
    model.rwkv.blocks[0].register_forward_pre_hook(lambda _, inputs: tokens.append(len(inputs[0])))
    packed = model.train_forward(x_p, x_a, m_p, m_a)
    torch.testing.assert_close(packed, separate)
    torch.testing.assert_close(torch.autograd.grad(loss_function(*packed), trained), expected)
    assert tokens == [(54 if padding == "skip" else 72) - 4 - 9]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_each_parameter_gets_one_gradient(checkpointing):
    model, counts = tiny_reward_model(), Counter()
    model.rwkv.activation_checkpointing = checkpointing
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    for name, parameter in trained.items():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: counts.update([name]))
    model.training_step(padded_pairs()).backward()
    assert counts == dict.fromkeys(trained, 1)


def test_all_ways_to_give_masks_agree_on_either_side():
    model, x = tiny_reward_model(), torch.tensor([[5, 0, 6, 0, 7]])
    expected = model(x, prompt_lengths=torch.tensor([2]))
    for before in (0, 3):
        padded = torch.nn.functional.pad(x, (before, 3 - before), value=-100)
        kinds = torch.tensor([[2] * before + [0, 0, 1, 1, 1] + [2] * (3 - before)])
        assert model(padded, prompt_mask=kinds) == expected
        assert model(padded, kinds != 2, prompt_mask=kinds == 0) == expected
        assert model(padded, (kinds != 2).long(), prompt_lengths=[2]) == expected
    assert model(x) == model(x, prompt_lengths=[0]) != expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_mask": torch.zeros(1, 3).long(), "prompt_lengths": [1]}, "not both"),
        ({"prompt_mask": torch.full((1, 3), 3)}, r"0 \(prompt\)"),
        ({"mask": torch.zeros(1, 3).bool()}, "all padding"),
        ({"mask": torch.ones(1, 4).bool()}, "shape"),
        ({"prompt_lengths": [1, 2]}, "one for each row"),
    ],
)
def test_bad_masks_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        tiny_reward_model()(torch.ones(1, 3).long(), **arguments)


@pytest.mark.filterwarnings("ignore:This model reads")
@pytest.mark.parametrize("config", [{}, {"padding": "embed", "max_length": 32}])
def test_a_score_does_not_depend_on_its_neighbours(config):
    model, responses = tiny_reward_model(**config), ["4", "", "a\0b", "a\0c", "long " * 30, "4"]
    together = model.score("What is 2 + 2?", responses)
    alone = torch.cat([model.score("What is 2 + 2?", response) for response in responses])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(model.score("What is 2 + 2?", responses[::-1]), together.flip(0))
    assert len(set(together[:5].tolist())) == 5
    assert model.score("Hi", []).shape == (0,)


def test_score_takes_messages():
    model = tiny_reward_model()
    x = torch.tensor([list(b"\0User: Hi\n\nAssistant: Yes\0")])
    prompt, reply = [{"role": "user", "content": "Hi"}], {"role": "assistant", "content": "Yes"}
    expected = model(x, prompt_lengths=[21]).expand(3)
    torch.testing.assert_close(model.score(prompt, ["Yes", reply, [reply]]), expected)


@pytest.mark.parametrize(
    ("version", "settings", "expected"),
    [
        (4, {}, {"time_mix_k": 1, "time_decay": 2, "time_first": 3}),
        (4, {"my_pile_stage": 2}, {"time_mix_k": 5, "time_decay": 5, "time_first": 5}),
        (4, {"layerwise_lr": 0}, {"time_mix_k": 1, "time_decay": 1, "time_first": 1}),
        (7, {}, {"w0": 2, "w1": 1, "a0": 1}),
        (7, {"schedule": "cosine", "warmup": 4}, {"w0": 0.5, "w1": 0.25}),
    ],
)
def test_multipliers_move_the_weights_under_a_users_trainer(version, settings, expected):
    """Adam's first step moves each weight by its learning rate."""
    args = {
        "lr_init": 0.01,
        "betas": (0.9, 0.99),
        "adam_eps": 1e-15,
        "layerwise_lr": 1,
        "n_embd": 0,
    }
    model = RewardModel(Namespace(**args | settings), tiny_rwkv(version))
    before = copy.deepcopy(model.rwkv.blocks[0].att)
    loader = torch.utils.data.DataLoader([padded_pairs()], batch_size=None)
    trainer = small_trainer(max_steps=1, gradient_clip_val=1.0)
    trainer.fit(model, loader, loader)
    assert "val/accuracy" in trainer.callback_metrics
    for name, multiplier in {"key.weight": expected.get("w1", 1), **expected}.items():
        moved = model.rwkv.blocks[0].att.get_parameter(name) - before.get_parameter(name)
        assert moved.abs().median().item() == pytest.approx(0.01 * multiplier, rel=1e-3), name


def test_a_users_trainer_can_clip_under_mixed_precision():
    model = tiny_reward_model()
    before = model.pred_reward.weight.clone()
    loader = torch.utils.data.DataLoader([padded_pairs()], batch_size=None)
    small_trainer(max_steps=1, gradient_clip_val=1.0, precision="bf16-mixed").fit(model, loader)
    assert not torch.equal(model.pred_reward.weight, before)


def test_loads_a_state_dict(tmp_path):
    model, other, x = tiny_reward_model(), tiny_reward_model(), torch.randint(256, (2, 5))
    other.load(saved(model, tmp_path / "rm.pth"))
    assert torch.equal(other(x), model(x))
    assert torch.equal(RewardModel.from_pretrained(tmp_path / "rm.pth")(x), model(x))
    with pytest.raises(UserError, match="missing keys: prompt_embed"):
        other.load(saved(model.rwkv, tmp_path / "lm.pth"))
    with pytest.raises(UserError, match="is a language model"):
        RewardModel.from_pretrained(tmp_path / "lm.pth")


def test_a_folder_keeps_everything(tmp_path):
    model = tiny_reward_model(padding="embed", max_length=20)
    model.offset, model.scale = 2.0, 4.0
    model.save_pretrained(tmp_path)
    loaded, raw = RewardModel.from_pretrained(tmp_path), model.score("Hi", ["a", "b"])
    assert torch.equal(loaded.score("Hi", ["a", "b"]), raw)
    assert torch.equal(loaded.score("Hi", ["a", "b"], normalize=True), (raw - 2) / 4)
    torch.testing.assert_close(RWKV.from_pretrained(tmp_path).state_dict(), model.rwkv.state_dict())

    code = (
        "import sys; sys.modules['deepspeed'] = None; from rwkv_rlhf import RewardModel; "
        f"print(RewardModel.from_pretrained('{tmp_path}').score('Hi', ['a', 'b']).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    assert json.loads(printed) == pytest.approx(raw.tolist(), abs=1e-6)


def test_saving_replaces_nothing_but_a_model_folder(tmp_path):
    model = tiny_reward_model()
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="other than a model folder"):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "notes.txt").exists()


def test_a_newer_format_is_refused(tmp_path):
    tiny_reward_model().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        RewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("version", VERSIONS)
def test_long_texts_are_scored_in_pieces_with_the_same_result(monkeypatch, version):
    model, sizes = tiny_reward_model(version), []
    texts = [("p", ("a", "b")), ("long" * 9, ("", "reply" * 9)), ("q", ("c",)), ("x" * 40, ("y",))]
    records = [Record(*text) for text in texts]
    whole = model.score_records(records)
    monkeypatch.setattr(scoring, "TOKENS", 16)
    model.rwkv.emb.register_forward_hook(lambda _, given, __: sizes.append(len(given[0])))
    torch.testing.assert_close(model.score_records(records), whole, atol=1e-5, rtol=0)
    assert max(sizes) == 16
