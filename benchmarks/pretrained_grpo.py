"""Benchmarks GRPO on SmolLM2-135M-Instruct.

`learn` checks that the reward rises, and `speed` times a training step against TRL's.
"""

import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import datasets
import torch
import transformers
import trl
from pytorch_lightning.callbacks import LambdaCallback

from benchmarks.common import report
from rwkv_rlhf import train
from rwkv_rlhf.cli import main
from rwkv_rlhf.support.allocator import keep_freed_memory
from tests.helpers import write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {"model.base": MODEL, "trainer.devices": 1, "trainer.log_every_n_steps": 1}
COMMON |= {"sampling.temperature": 1.0, "grpo.kl_coef": 0, "grpo.max_kl": None}
PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS, STEPS = 2, 256, 8, 32, 3


def comparisons() -> list[dict[str, str]]:
    """Returns shuffled prompts that ask which of two numbers is larger, with their answers."""
    pairs = [(a, b) for a in range(10, 100) for b in range(10, a)]
    rng = random.Random(0)
    rng.shuffle(pairs)
    question = "Which is larger, {} or {}? Answer with the number only."
    return [{"prompt": question.format(*rng.sample(x, 2)), "answer": f"{x[0]}"} for x in pairs]


def learn(folder: Path) -> None:
    """Trains GRPO to name the larger of two numbers, and evaluates it on 200 held-out prompts."""
    rows = comparisons()
    options = COMMON | {"output_dir": folder / "run", "data.template": "chat", "optim.lr": 1e-5}
    options |= {"reward.function": "exact_match", "sampling.max_new_tokens": 8}
    options |= {"grpo.iterations": 20, "data.batch_size": 4, "grpo.no_stop_penalty": 0.1}
    run = train("grpo", options=options, train_data=rows[232:], val_data=rows[:32])
    held_out = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows[32:232]
    ]
    data = write_rows(folder / "test.jsonl", held_out)
    sampling = ["--sampling.max_new_tokens=8", "--sampling.temperature=1", "--samples=4"]
    judged = [f"--policy={run.final}", f"--baseline={MODEL}", "--reward.function=exact_match"]
    main(["eval", f"--data={data}", *judged, *sampling, f"--report={folder}/eval.html"])


def speed(folder: Path) -> None:
    """Times a GRPO step here and in TRL, in alternating runs, leaving out each first step."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    words = [
        x for x in tokenizer.get_vocab() if x[0] == "Ġ" and x[1:].isalpha() and x[1:].isascii()
    ]
    rng, lengths = random.Random(0), {"ours": [], "TRL": []}
    texts = ["".join(rng.choices(sorted(words), k=PROMPT_TOKENS)) for _ in range(PROMPTS * STEPS)]
    rows = [{"prompt": text.replace("Ġ", " ")} for text in texts]
    assert {len(tokenizer(row["prompt"]).input_ids) for row in rows} == {PROMPT_TOKENS}
    starts: list[float] = []

    def reward_for(name: str):
        def reward(completion_ids, **_):
            lengths[name] += map(len, completion_ids)
            return [float(sum(ids) % 7) for ids in completion_ids]

        return reward

    def ours() -> None:
        options = COMMON | {
            "output_dir": folder / "ours",
            "overwrite": True,
            "data.val_fraction": 0,
        }
        options |= {"data.template": "plain", "data.batch_size": PROMPTS, "grpo.samples": SAMPLES}
        options |= {"sampling.max_new_tokens": NEW_TOKENS, "grpo.iterations": STEPS}
        clock = LambdaCallback(on_train_batch_end=lambda *_: starts.append(time.perf_counter()))
        train(
            "grpo",
            None,
            options,
            train_data=rows,
            reward_functions=[reward_for("ours")],
            callbacks=clock,
        )

    def theirs() -> None:
        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                starts.append(time.perf_counter())

        config = trl.GRPOConfig(
            f"{folder}/trl",
            per_device_train_batch_size=PROMPTS * SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=NEW_TOKENS,
            max_steps=STEPS,
            model_init_kwargs={"dtype": torch.float32},
            **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False},
            **{"report_to": "none", "save_strategy": "no"},
        )
        data = datasets.Dataset.from_list(rows)
        trl.GRPOTrainer(MODEL, reward_for("TRL"), config, data, callbacks=[Clock()]).train()

    seconds = {"ours": [], "TRL": []}
    for name, run in [("ours", ours), ("TRL", theirs)] * 2:
        starts.clear()
        run()
        seconds[name] += [end - start for start, end in pairwise(starts)]
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    rows = [(x, y, y / medians["ours"], statistics.mean(lengths[x])) for x, y in medians.items()]
    title = f"A step: {PROMPTS} prompts of {PROMPT_TOKENS}, {SAMPLES} samples of {NEW_TOKENS}"
    report(title, ("", "Seconds", "Times ours", "Tokens a reply"), rows)


if __name__ == "__main__":
    keep_freed_memory()  # for both, as they share the process
    with tempfile.TemporaryDirectory() as temporary:
        for name in sys.argv[1:] or ("learn", "speed"):
            {"learn": learn, "speed": speed}[name](Path(temporary))
