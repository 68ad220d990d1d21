import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rwkv_rlhf.models import heads


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_chunks_equal_the_whole_in_float64(monkeypatch, used):
    monkeypatch.setattr(heads, "_CPU_LOGITS", 3 * 50)
    head, targets = heads.LanguageHead(8, 50, bias=False), torch.randint(50, [10])
    hidden, pulls = (4 * torch.randn(10, 8)).requires_grad_(), torch.randn(2, 10)
    exact = torch.distributions.Categorical(logits=hidden.double() @ head.weight.double().T)

    def results(outputs):
        total = sum(outputs[i].float() @ pulls[i] for i in used)
        return [x.float() for x in (*outputs, *torch.autograd.grad(total, [hidden, head.weight]))]

    expected = results([exact.log_prob(targets), exact.entropy()])
    torch.testing.assert_close(results(head(hidden, targets, True)), expected, atol=2e-5, rtol=1e-5)


def test_the_logits_of_a_batch_never_exist():
    head, hidden = heads.LanguageHead(4, 65536, bias=False), torch.randn(600, 4, requires_grad=True)
    with LargestTensor() as largest:
        sum(head(hidden, torch.arange(600), True)).sum().backward()
    assert 65536 <= largest.size <= 128 * 65536
