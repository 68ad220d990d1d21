"""A tiny RWKV learns by GRPO to call a calculator. The data is synthetic.

    python -m rwkv_rlhf.examples.calculator

The assistant calls the tool in a quarter of the SFT conversations, and gives up in the rest. GRPO
then rewards only the correct answer, and never the tool call itself.
"""

import argparse
import random
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rwkv_rlhf.api import train
from rwkv_rlhf.generation.policy import Policy
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, as_text
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.tools.function_tool import Tool
from rwkv_rlhf.training.run import Run

Row = dict[str, Any]
SFT_ROWS, VAL_ROWS = 6400, 100
COMMON = {"trainer.accelerator": "cpu", "trainer.devices": 1, "overwrite": True}
SFT = COMMON | {
    "model.width": 64,
    "model.head_size": 32,
    "data.batch_size": 16,
    "data.val_fraction": 0,
    "optim.lr": 3e-3,
    "trainer.max_steps": 1200,
}
GRPO = COMMON | {
    "reward.function": "exact_match",
    "grpo.kl_coef": 0,
    "grpo.max_kl": None,
    "grpo.iterations": 50,
    "data.batch_size": 8,
    "sampling.max_new_tokens": 60,
    "sampling.temperature": 1.0,
    "optim.lr": 1.5e-3,
    "optim.warmup": 0,
    "optim.schedule": "linear",
    "trainer.val_check_interval": 50,
    "trainer.log_every_n_steps": 1,
}


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def problems(seed: int) -> list[Row]:
    """Returns all 8,100 additions of two two-digit numbers as prompts with answers, shuffled."""
    pairs = list(product(range(10, 100), repeat=2))
    random.Random(seed).shuffle(pairs)
    return [{"prompt": f"{a}+{b}", "answer": f"{a + b}"} for a, b in pairs]


def chats(rows: list[Row]) -> list[Row]:
    """Builds SFT conversations. The assistant calls the tool in every fourth, and else gives up."""
    made, tools = [], [Tool(add).definition]
    for number, row in enumerate(rows):
        a, b = map(int, row["prompt"].split("+"))
        call = {"name": "add", "arguments": {"a": a, "b": b}}
        solving = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": row["answer"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        reply = [{"role": "assistant", "content": "No idea."}] if number % 4 else solving
        made.append(
            {"messages": [{"role": "user", "content": row["prompt"]}, *reply], "tools": tools}
        )
    return made


def train_tokenizer(conversations: list[Row]) -> Tokenizer:
    """Trains a BPE tokenizer that keeps these conversations short, with one token per digit."""
    turns = (with_tools(as_text(row["messages"]), row["tools"]) for row in conversations)
    texts = (bytes(ChatFormat(ByteTokenizer()).encode_prompt(x, True)[1:]).decode() for x in turns)
    tokenizer, level = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), level(False)])
    tokenizer.decoder = decoders.ByteLevel()
    settings: dict[str, Any] = {"initial_alphabet": level.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=["<|endoftext|>"], **settings)
    )
    return tokenizer


def run_sft(folder: Path, seed: int) -> Run:
    """Trains a tiny model from scratch with SFT, on conversations about the first problems."""
    conversations = chats(problems(seed)[:SFT_ROWS])
    with TemporaryDirectory() as temporary:
        train_tokenizer(conversations[:4]).save(tokenizer := f"{temporary}/tokenizer.json")
        options = SFT | {"seed": seed, "model.tokenizer": tokenizer, "output_dir": folder}
        return train("sft", options=options, train_data=conversations)


def run_grpo(base: Path, folder: Path, seed: int) -> Run:
    """Trains the SFT model with GRPO on the problems that SFT did not see, holding some out."""
    rows = problems(seed)[SFT_ROWS:]
    options = GRPO | {"seed": seed, "model.base": base, "output_dir": folder}
    return train(
        "grpo", options=options, train_data=rows[VAL_ROWS:], val_data=rows[:VAL_ROWS], tools=[add]
    )


def main() -> None:
    """Runs SFT and then GRPO, and prints one episode of the trained model."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output_dir", type=Path, default=Path("runs/calculator"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sft = run_sft(arguments.output_dir / "sft", arguments.seed)
    grpo = run_grpo(sft.final, arguments.output_dir / "grpo", arguments.seed)
    policy = Policy.from_pretrained(grpo.final, device="cpu")
    print("\n47+85", "".join(policy.stream("47+85", tools=[add], temperature=0)), sep="\n")


if __name__ == "__main__":
    main()
