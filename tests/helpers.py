"""Small models, data and runs that many tests share."""

import csv
import json
from itertools import combinations
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

from rwkv_rlhf import RWKV, RewardConfig, RewardModel
from rwkv_rlhf.cli import main
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.generation import Request
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.packing import span
from rwkv_rlhf.support import bundled
from rwkv_rlhf.text import ByteTokenizer
from rwkv_rlhf.training import run as engine_run

ROOT = Path(__file__).parent.parent
VERSIONS = [4, 5, 6, 7]
TINY = {"model.tokenizer": "bytes", "model.width": 16, "model.head_size": 8}


def noised(model, scale=0.1):
    """A new model has zeros that hide whole paths. With noise, every weight matters."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn_like(parameter)
    return model


def tiny_rwkv(version=7, vocab_size=256, layers=2, width=16, head_size=8):
    rwkv = noised(RWKV(Architecture.new(vocab_size, version, layers, width, head_size)))
    if vocab_size >= 256:
        rwkv.use_tokenizer(ByteTokenizer())
    return rwkv


def tiny_reward_model(version=7, **config):
    return noised(RewardModel(RewardConfig(**config), tiny_rwkv(version)))


def random_sequences(seed):
    """Each goes on from some part of an earlier one, so they make a deep tree."""
    rng = np.random.default_rng(seed)
    sequences = [span([], 0)]
    for _ in range(12):
        earlier = sequences[rng.integers(len(sequences) // 2, len(sequences))]
        kept = earlier[: rng.choice([0, len(earlier) // 2, *[len(earlier)] * 4])]
        length = rng.choice([0, 1, 5, 20, 20])
        more = span(rng.integers(1, 4, length), rng.integers(2, size=length))
        sequences.append(np.concatenate([kept, more]))
    return [sequences[index] for index in rng.permutation(len(sequences))]


def saved(model, path):
    torch.save(model.state_dict(), path)
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def keep_first_rows(path, count):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


def demo_rows(name, count):
    lines = bundled.resolve(f"bundled:demo/{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[:count]]


def record_of(kind, row, **options):
    (record,) = kind.read(Fields(row, ReadOptions(**options)))[1]
    return record


def flags(options):
    def as_text(value):
        return json.dumps(value, default=str) if isinstance(value, list | None) else value

    return [f"--{name}={as_text(value)}" for name, value in options.items()]


def run(command, options):
    main([command, *flags(options)])


def final_weights(folder):
    return load_file(folder / "final" / "model.safetensors")


def metrics(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def trained(command, options):
    """Runs a command, and returns its LightningModule."""
    with mock.patch.object(engine_run, "fit", wraps=engine_run.fit) as fit:
        run(command, options)
    return fit.call_args.args[0]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_same_weights(actual, expected, atol=0.0):
    torch.testing.assert_close(final_weights(actual), final_weights(expected), atol=atol, rtol=0)


def all_pairs(cases):
    """Few of the cases, yet every two values that meet in any case still meet in one."""

    def pairs(case):
        return set(combinations(enumerate(case), 2))

    cases, chosen = list(cases), []
    uncovered = set().union(*map(pairs, cases))
    while uncovered:
        chosen.append(max(cases, key=lambda case: len(pairs(case) & uncovered)))
        uncovered -= pairs(chosen[-1])
    return chosen


CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_transformer(folder, kind="qwen3", **changes):
    """A random Hugging Face model with a byte tokenizer and a chat template, in that folder."""
    import tokenizers
    import transformers

    level = tokenizers.pre_tokenizers.ByteLevel
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(sorted(level.alphabet()))}, [])
    )
    inner.pre_tokenizer, inner.decoder = (
        level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|im_start|>", "chat_template": CHAT_ML}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    sizes = {"vocab_size": 258, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "pad_token_id": 256,
    }
    config = transformers.AutoConfig.for_model(
        kind, **sizes | {"tie_word_embeddings": True} | changes
    )
    model = noised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    return model.eval()


def answered(record, replies, tokens=()):
    """Returns the request for the record's prompt, as if the engine had given those replies."""
    return Request(tokens, prompt=record.prompt, columns=record.columns, replies=replies)
