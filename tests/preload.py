"""What is imported once, before the ranks fork."""

import gc

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (every ZeRO run imports it)
import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401

import rwkv_rlhf.runs.plots
import tests.helpers  # noqa: F401

rwkv_rlhf.runs.plots.plot_curves = lambda *_: None  # they take as long as a short run
gc.freeze()  # or every collection in a rank would copy all these pages
gc.set_threshold(50_000)
