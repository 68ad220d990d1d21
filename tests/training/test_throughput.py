import time
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rwkv_rlhf.models.factory import attach_adapter
from rwkv_rlhf.models.log_probs import compute_log_probs
from rwkv_rlhf.options.run import AdapterOptions
from rwkv_rlhf.packing import pack, span
from rwkv_rlhf.training import throughput
from tests.helpers import metrics, run, tiny_rwkv


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_the_flops_are_those_that_torch_counts(adapter):
    model, meter = tiny_rwkv(layers=4, width=128), throughput.ThroughputMeter()
    attach_adapter(model, AdapterOptions(kind=adapter, rank=2), False)
    meter.watch(model, [model])
    batch = pack([span(range(40), [0] * 30 + [1] * 10)])
    compute_log_probs(model, batch)  # outside a step
    with meter.measure(), FlopCounterMode(display=False) as counter:
        compute_log_probs(model, batch).log_probs.sum().backward()
        with torch.no_grad():
            compute_log_probs(model, batch)
    assert meter.trained_tokens == 40
    assert meter.flops == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_a_run_logs_tokens_and_flops_over_the_steps_seconds(sft, tmp_path):
    """With a clock on which each step takes 2 s, and a device of a million FLOP/s."""
    (tmp_path / "one.jsonl").write_text('{"text": "123456789"}\n')
    sft |= {"data.train": tmp_path / "one.jsonl", "data.val": None, "data.val_fraction": 0}
    clock = mock.Mock(wraps=time, perf_counter=mock.Mock(side_effect=range(0, 99, 2)))
    with mock.patch.multiple(throughput, time=clock, matmul_rate=lambda *_: 1e6):
        run("sft", sft | {"trainer.max_steps": 2})
    tokens = 1 + 9 + 1  # between the tokens that start and end a text
    assert metrics(sft["output_dir"], "time/tokens_per_second") == [tokens / 2] * 2
    in_blocks = sum(weight.numel() for weight in tiny_rwkv().blocks.parameters())
    flops = 6 * (tokens * in_blocks + (tokens - 1) * 256 * 16)
    assert metrics(sft["output_dir"], "time/utilization") == pytest.approx([flops / 2e6] * 2)


def test_timing_the_device_leaves_the_seed_alone():
    state = torch.get_rng_state()
    assert throughput.matmul_rate.__wrapped__(torch.device("cpu"), torch.float32, False) > 0
    assert torch.equal(state, torch.get_rng_state())
