"""A rollout beside `generate`, and where the time of a PPO iteration goes."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.common import interleaved, large_product, report
from benchmarks.reward_step import build, matrix_operations
from rwkv_rlhf import RWKV
from rwkv_rlhf.engine.logger import RunFolderLogger
from rwkv_rlhf.generation import Sampler
from rwkv_rlhf.methods.ppo.module import PPOModule
from rwkv_rlhf.models.heads import LanguageHead
from rwkv_rlhf.options.online import SamplingOptions
from rwkv_rlhf.packing import TokenKind, span
from rwkv_rlhf.text import ChatFormat, WorldTokenizer
from tests import oracles
from tests.helpers import run, write_rows

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS, VOCAB = 8, 128, 4, 32, 65536


def rollout() -> None:
    """rwkv7-hf takes minutes, so it runs once."""
    tokens = torch.randint(1, 65530, (PROMPTS, PROMPT_TOKENS))
    models = {version: build(version, VOCAB).rwkv for version in (7, 4)}

    def ours(model: RWKV) -> Callable[[], int]:
        model.chat_format = ChatFormat(WorldTokenizer(), "chat")
        sampler = Sampler(model, SamplingOptions(max_new_tokens=NEW_TOKENS))
        prompts, seeds = (
            [span(row, TokenKind.PROMPT) for row in tokens],
            [[i] for i in range(PROMPTS)],
        )
        return lambda: sum(
            len(item.tokens) for of in sampler.sample(prompts, seeds, SAMPLES) for item in of
        )

    def theirs(model: torch.nn.Module) -> Callable[[], int]:
        sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0, "pad_token_id": 0}
        sizes = {"max_new_tokens": NEW_TOKENS, "num_return_sequences": SAMPLES}
        return lambda: model.eval().generate(tokens, **sampling, **sizes)[:, PROMPT_TOKENS:].numel()

    contenders = {
        "ours, v7": ours(models[7]),
        "ours, v4": ours(models[4]),
        "transformers, v4": theirs(oracles.transformers_v4(models[4])[0]),
    }
    sampled = PROMPTS * SAMPLES * NEW_TOKENS
    assert all(contender() == sampled for contender in contenders.values())
    product, operations = large_product()
    once = {"rwkv7-hf, v7": theirs(oracles.rwkv7_hf(models[7])[0])}
    seconds = interleaved(contenders | {"matmul bound": product}, 5) | interleaved(once, 1)
    work = (tokens.numel() + sampled) * matrix_operations(models[7])
    seconds["matmul bound"] *= (work + 2 * sampled * models[7].head.weight.numel()) / operations
    rows = [(name, taken, taken / seconds["ours, v7"]) for name, taken in seconds.items()]
    title = f"{PROMPTS} prompts of {PROMPT_TOKENS}, {SAMPLES} samples of {NEW_TOKENS}"
    report(f"Rollout: {title}, vocabulary {VOCAB:,}", ("", "Seconds", "Times ours, v7"), rows)


def ppo_iteration() -> None:
    """The same sizes, with a reward model and a critic as large as the policy, over two epochs."""
    seconds = Counter[str]()

    def timed(owner: object, name: str, part: str) -> object:
        function = getattr(owner, name)

        @wraps(function)  # Lightning reads the signature
        def wrapper(*arguments: object, **options: object) -> object:
            start = time.perf_counter()
            result = function(*arguments, **options)
            seconds[part] += time.perf_counter() - start
            return result

        return patch.object(owner, name, wrapper)

    totals: list[Counter[str]] = []
    with tempfile.TemporaryDirectory() as name, ExitStack() as patches:
        folder, model = Path(name), build(7, VOCAB)
        model.rwkv.use_tokenizer(WorldTokenizer())
        model.save_pretrained(folder / "rm")
        model.rwkv.save_pretrained(folder / "policy")
        rows = [{"prompt": f"{i}" + " word" * (PROMPT_TOKENS - 2)} for i in range(PROMPTS)]
        parts = {
            "Forward passes": [(RWKV, "hidden_states"), (LanguageHead, "forward")],
            "Backward passes": [(torch.Tensor, "backward")],
            "Optimizer and clipping": [
                (torch.optim.AdamW, "step"),
                (torch.nn.utils, "clip_grad_norm_"),
            ],
            "all": [(PPOModule, "training_step"), (RunFolderLogger, "log_metrics")],
        }
        for part, functions in parts.items():
            for owner, function in functions:
                patches.enter_context(timed(owner, function, part))
        closing = patch.object(
            PPOModule, "check_final_model", lambda _: totals.append(seconds.copy())
        )
        patches.enter_context(closing)
        options = {"model.base": folder / "policy", "reward.model": folder / "rm"}
        options |= {
            "data.train": write_rows(folder / "prompts.jsonl", rows),
            "data.val_fraction": 0,
        }
        options |= {"data.batch_size": PROMPTS, "sampling.max_new_tokens": NEW_TOKENS}
        options |= {"ppo.samples": SAMPLES, "ppo.epochs": 2, "ppo.iterations": 2}
        run("ppo", options | {"trainer.accelerator": "cpu", "output_dir": folder / "run"})
    (spent,) = totals
    total = spent.pop("all")
    spent["All else"] = total - spent.total()
    rows = [(part, taken / 2, taken / total) for part, taken in spent.items()]
    report("A PPO iteration", ("", "Seconds", "Fraction"), rows)
