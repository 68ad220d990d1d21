"""Small models, data and runs that many tests share."""

import csv
import faulthandler
import json
import multiprocessing
import os
import socket
import sys
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

from rwkv_rlhf import RWKV, RewardConfig, RewardModel, bundled
from rwkv_rlhf.cli import main
from rwkv_rlhf.cli.commands import COMMANDS
from rwkv_rlhf.data.columns import Fields
from rwkv_rlhf.data.schemas import SCHEMAS
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text import ByteTokenizer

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


def saved(model, path):
    torch.save(model.state_dict(), path)
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def demo_rows(name, count):
    lines = bundled.resolve(f"bundled:demo/{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[:count]]


def record_of(kind, row, **options):
    fields = Fields(row, ReadOptions(**options))
    return kind.finish(SCHEMAS[kind.schema(fields)].read(fields), fields)


def flags(options):
    return [f"--{name}={'null' if value is None else value}" for name, value in options.items()]


def run(command, options):
    main([command, *flags(options)])


def final_weights(folder):
    return load_file(folder / "final" / "model.safetensors")


def metrics(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def trained(command, options):
    """Runs a command, and returns its task."""
    command = COMMANDS[command]
    return command.call(command.parse(flags(options)))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_same_weights(actual, expected, atol=0.0):
    torch.testing.assert_close(final_weights(actual), final_weights(expected), atol=atol, rtol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def launched(function, *arguments, ranks=2):
    """Calls the function in one process for each rank, and kills them all on leaving.

    The processes fork from a server that has done the slow imports once.
    """
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    results, port = context.SimpleQueue(), free_port()
    processes = [
        context.Process(target=_rank, args=(rank, ranks, port, results, function, arguments))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        yield processes, results
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def on_ranks(function, *arguments, ranks=2):
    """What each rank returned. The first failure ends them all."""
    returned = {}
    with launched(function, *arguments, ranks=ranks) as (processes, results):
        while len(returned) < ranks:
            died = any(process.exitcode for process in processes)
            if results.empty():
                assert not died, "a rank hung or died"
                time.sleep(0.01)
                continue
            rank, failure, returned[rank] = results.get()
            assert failure is None, f"rank {rank} failed:\n{failure}"
    return [returned[rank] for rank in range(ranks)]


def _rank(rank, ranks, port, results, function, arguments):
    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{ranks}")
    os.environ.update(MASTER_PORT=f"{port}")
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(int(os.environ.get("RANK_TIMEOUT", 900)), exit=True, file=2)
    try:
        results.put((rank, None, function(*arguments)))
    except BaseException:
        results.put((rank, traceback.format_exc()[-3000:], None))
    sys.stderr.flush()
    os._exit(0)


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
