"""What `on_ranks` imports once, before it forks."""

import deepspeed  # noqa: F401

import rwkv_rlhf.run.session  # noqa: F401
import tests.helpers  # noqa: F401
