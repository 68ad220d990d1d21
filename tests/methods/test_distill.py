import pytest
import torch

from rwkv_rlhf import RWKV
from rwkv_rlhf.generation.replies import as_example
from rwkv_rlhf.models import heads
from tests.helpers import flags, metrics, run, saved, summary, tiny_rwkv, trained


@pytest.fixture
def distill(ppo, tmp_path):
    """The teacher is of another version and size."""
    tiny_rwkv(6, layers=3, width=24).save_pretrained(tmp_path / "teacher")
    options = {name.replace("ppo.", "distill."): value for name, value in ppo.items()}
    del options["reward.function"]
    return options | {"distill.teacher": tmp_path / "teacher", "distill.epochs": 1}


def test_the_loss_and_its_gradient_are_the_reverse_kls(distill, monkeypatch):
    monkeypatch.setattr(heads, "_CPU_LOGITS", 5 * 256)
    module = trained("distill", distill | {"trainer.max_steps": 0})
    examples = [as_example(each) for each in module.sample_for_training([0, 1])]
    found = module._compute_losses(examples, module._split(examples, [0])[0]).sum()

    student, teacher, expected = module.model, RWKV.from_pretrained(distill["distill.teacher"]), 0
    for sequence in examples[0].sequences():
        tokens, start = torch.from_numpy(sequence[None, :-1, 0]), len(examples[0].prompt) - 1
        ours, theirs = (
            torch.distributions.Categorical(logits=model(tokens)[0, start:].double() / 0.7)
            for model in (student, teacher)
        )
        expected += torch.distributions.kl_divergence(ours, theirs).sum()
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    weights = [student.head.weight, student.emb.weight]
    gradients = (torch.autograd.grad(loss, weights) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_student_nears_the_teacher(distill):
    run("distill", distill | {"trainer.max_steps": 12, "optim.lr": 0.02})
    start, *_, end = metrics(distill["output_dir"], "val/loss")
    assert end < 0.7 * start


def test_a_student_is_at_no_distance_from_itself(distill):
    run("distill", distill | {"distill.teacher": distill["model.base"], "trainer.max_steps": 0})
    assert summary(distill["output_dir"])["val/loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("strategy", ["json", "fsdp"])
def test_two_ranks_equal_one(distill, two_ranks, equal_and_resumable, strategy):
    equal_and_resumable("distill", distill | {"distill.beta": 0.5}, two_ranks(strategy))


def test_mistakes(distill, tmp_path, error_of):
    assert "--distill.teacher" in error_of("distill", *flags(distill | {"distill.teacher": None}))
    other = {"distill.teacher": saved(tiny_rwkv(vocab_size=100), tmp_path / "other.pth")}
    assert "different vocabulary" in error_of("distill", *flags(distill | other))
    assert not distill["output_dir"].exists()
