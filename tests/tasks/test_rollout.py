import torch

from rwkv_rlhf.tasks.rollout import Rollout


def test_the_zeros_of_an_idle_pass_erase_nothing():
    mask = torch.tensor([[[True, False]], [[True, True]]])
    rollout = Rollout([], [], mask, mask[..., 0])
    rollout.put("x", [1, 0], torch.tensor([1.0, 2, 3]))
    rollout.put("x", [0], torch.zeros(1))
    assert rollout.per_token["x"].tolist() == [[[3, 0]], [[1, 2]]]
