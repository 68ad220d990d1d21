"""Benchmarks rollout generation against other libraries, and profiles a PPO iteration."""

import copy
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
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.requests import sample_seeds
from rwkv_rlhf.methods.ppo.module import PPOModule
from rwkv_rlhf.models.heads import LanguageHead
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.text import ChatFormat, WorldTokenizer
from tests import oracles
from tests.helpers import run, saved, write_rows

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS, VOCAB = 8, 128, 4, 32, 65536


def rwkv_package_rollout(model: RWKV, tokens: torch.Tensor) -> Callable[[], int]:
    """Returns a function that runs the rollout with the `rwkv` package, a sequence at a time.

    Like our engine, it reads each prompt once and copies the state for each sample.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = saved(model, Path(folder) / "model.pth")
        package = oracles.rwkv_package(path, model.architecture.version)

    def generate() -> int:
        for prompt in tokens.tolist():
            start = package.forward(prompt, None)
            for _ in range(SAMPLES):
                logits, state = copy.deepcopy(start)
                for _ in range(NEW_TOKENS):
                    token = torch.multinomial((logits / 0.7).softmax(-1), 1)
                    logits, state = package.forward(token.tolist(), state)
        return len(tokens) * SAMPLES * NEW_TOKENS

    return generate


def rollout() -> None:
    """Times our rollout against the `rwkv` package, transformers and the matmul lower bound."""
    tokens = torch.randint(1, 65530, (PROMPTS, PROMPT_TOKENS))
    models = {version: build(version, VOCAB).rwkv for version in (7, 4)}

    def ours(model: RWKV) -> Callable[[], int]:
        model.chat_format = ChatFormat(WorldTokenizer(), "chat")
        engine = Engine(model)

        def generate() -> int:
            requests = [
                Request(row, sample_seeds([index], SAMPLES))
                for index, row in enumerate(tokens.tolist())
            ]
            engine.generate(requests, SamplingOptions(max_new_tokens=NEW_TOKENS))
            engine.clear_cache()
            return sum(len(reply.token_ids) for request in requests for reply in request.replies)

        return generate

    def theirs(model: torch.nn.Module) -> Callable[[], int]:
        sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0, "pad_token_id": 0}
        sizes = {"max_new_tokens": NEW_TOKENS, "num_return_sequences": SAMPLES}
        return lambda: model.eval().generate(tokens, **sampling, **sizes)[:, PROMPT_TOKENS:].numel()

    contenders = {"ours, v7": ours(models[7]), "ours, v4": ours(models[4])}
    peers = {
        "rwkv package, v7": rwkv_package_rollout(models[7], tokens),
        "transformers, v4": theirs(oracles.transformers_v4(models[4])[0]),
    }
    sampled = PROMPTS * SAMPLES * NEW_TOKENS
    assert all(contender() == sampled for contender in contenders.values())
    product, operations = large_product()
    seconds = interleaved(contenders | {"matmul bound": product}, 21, peers)
    work = (tokens.numel() + sampled) * matrix_operations(models[7])
    seconds["matmul bound"] *= (work + 2 * sampled * models[7].head.weight.numel()) / operations
    rows = [(name, taken, taken / seconds["ours, v7"]) for name, taken in seconds.items()]
    title = f"{PROMPTS} prompts of {PROMPT_TOKENS}, {SAMPLES} samples of {NEW_TOKENS}"
    report(f"Rollout: {title}, vocabulary {VOCAB:,}", ("", "Seconds", "Times ours, v7"), rows)


def ppo_iteration() -> None:
    """Reports how a PPO iteration's time divides among forward, backward and optimizer work.

    The reward model and the critic are as large as the policy, and each iteration has two epochs.
    """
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
