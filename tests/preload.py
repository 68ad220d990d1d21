"""What `on_ranks` imports once, before it forks."""

import gc

import deepspeed  # noqa: F401
import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401

import rwkv_rlhf.run.session  # noqa: F401
import tests.helpers  # noqa: F401

gc.freeze()  # or every collection in a rank would copy all these pages
