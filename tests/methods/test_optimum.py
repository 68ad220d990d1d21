"""A task small enough to list every reply. Maximising reward less beta times the KL has the closed
form: policy(reply) is proportional to reference(reply) * exp(reward / beta)."""

from itertools import product

import pytest
import tokenizers
import torch

from rwkv_rlhf import RWKV
from rwkv_rlhf.text import JsonTokenizer
from tests.helpers import run, summary, tiny_rwkv, write_rows

BETA, TEMPERATURE, PENALTY, LONGEST = 0.5, 0.7, 0.4, 3
PROMPTS = {"a": 1, "b": 2}
STOPPED = [(*words, 0) for length in range(LONGEST) for words in product((1, 2), repeat=length)]
REPLIES = [*STOPPED, *product((1, 2), repeat=LONGEST)]
REWARD = """
def f(prompts, completions):
    return [0.5 * y.count(x) - 0.8 * y.startswith("b a") for x, y in zip(prompts, completions)]
"""


def reward(prompt, reply):
    return 0.5 * reply.count(prompt) - 0.8 * (reply[:2] == (2, 1)) - PENALTY * (0 not in reply)


def log_probabilities(model):
    """[prompts, replies]"""

    def one(prompt, reply):
        logits = model(torch.tensor([[0, prompt, *reply]]))[0, 1:-1] / TEMPERATURE
        return logits.log_softmax(1)[range(len(reply)), reply].sum().item()

    return torch.tensor([[one(prompt, reply) for reply in REPLIES] for prompt in PROMPTS.values()])


def distance(log_p, log_q):
    """Total variation, for the worse prompt."""
    return (log_p.exp() - log_q.exp()).abs().sum(1).max().item() / 2


@pytest.fixture
def toy(tmp_path):
    words = tokenizers.models.WordLevel({"<|endoftext|>": 0, **PROMPTS}, "a")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    model = tiny_rwkv(vocab_size=3, layers=1, width=32)
    model.use_tokenizer(JsonTokenizer(tmp_path / "tokenizer.json"))
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "reward.py").write_text(REWARD)
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    return {
        "model.base": tmp_path / "base",
        "reward.function": f"{tmp_path}/reward.py:f",
        "data.train": write_rows(tmp_path / "train.jsonl", rows),
        "data.val": write_rows(tmp_path / "val.jsonl", rows * 20),
        "data.batch_size": 2,
        "sampling.max_new_tokens": LONGEST,
        "sampling.temperature": TEMPERATURE,
        "optim.lr": 3e-3,
        "trainer.accelerator": "cpu",
        "trainer.val_check_interval": 1000,
        "output_dir": tmp_path / "run",
    }


@pytest.mark.parametrize(
    ("command", "own"), [("ppo", {"value_coef": 0.5}), ("grpo", {"method": "rloo"})]
)
@pytest.mark.slow
def test_the_optimum_is_reached_and_its_exact_kl_reported(toy, command, own):
    method = {"iterations": 150, "samples": 128, "epochs": 2, **own}
    method |= {"kl_coef": BETA, "no_stop_penalty": PENALTY}
    run(command, toy | {f"{command}.{name}": value for name, value in method.items()})
    reference = log_probabilities(RWKV.from_pretrained(toy["model.base"]))
    learned = log_probabilities(RWKV.from_pretrained(toy["output_dir"] / "final"))
    rewards = torch.tensor([[reward(x, reply) for reply in REPLIES] for x in PROMPTS.values()])

    def optimum(beta):
        return (reference + rewards / beta).log_softmax(1)

    assert distance(learned, optimum(BETA)) < 0.02
    for wrong in (reference, optimum(BETA * TEMPERATURE), optimum(BETA / TEMPERATURE)):
        assert distance(learned, wrong) > 0.05
    exact = (learned.exp() * (learned - reference)).sum(1).mean().item()
    assert summary(toy["output_dir"])["val/kl"] == pytest.approx(exact, abs=0.03) and exact > 0.2
