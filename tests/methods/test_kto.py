import datasets
import pytest
import transformers
import trl

from rwkv_rlhf.data.schemas.kinds import UNPAIRED, LeftOut
from rwkv_rlhf.errors import UserError
from tests.helpers import (
    demo_rows,
    flags,
    metrics,
    record_of,
    run,
    summary,
    tiny_transformer,
    write_rows,
)


def thumbs(count):
    sides = [("chosen", True), ("rejected", False), ("chosen", True)] * count
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": label}
        for row, (side, label) in zip(demo_rows("pairs", count), sides, strict=False)
    ]


@pytest.fixture
def kto(dpo, tmp_path):
    """Thumbs and pairs, in one data set."""
    rows = [*thumbs(15), *demo_rows("pairs", 21)[15:]]
    return dpo | {"data.train": write_rows(tmp_path / "thumbs.jsonl", rows)}


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"prompt": "q", "completion": "a", "label": False}, (False,)),
        ({"prompt": "q", "response": "a", "feedback": "👍"}, (True,)),
        ({"messages": [{"role": "assistant", "content": "a"}], "label": 1}, (True,)),
        ({"prompt": "q", "completion": "yes", "label": "yes"}, (True,)),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, (True, False)),
        (
            {"prompt": "q", "response_a": "a", "response_b": "b", "winner": "both bad"},
            (False, False),
        ),
    ],
)
def test_the_labels_of_a_row(row, labels):
    assert record_of(UNPAIRED, row).labels == labels


def test_a_label_is_never_guessed():
    rated = {"prompt": "q", "response": "a", "rating": 4}
    with pytest.raises(UserError, match="nothing says whether"):
        record_of(UNPAIRED, rated)
    assert record_of(UNPAIRED, rated, labels={4: "good"}).labels == (True,)
    with pytest.raises(UserError, match="nothing says whether"):
        record_of(UNPAIRED, {"prompt": "q", "response": "a", "label": 1}, labels={5: "good"})
    with pytest.raises(UserError, match="one label for two"):
        record_of(UNPAIRED, {"prompt": "q", "completion": ["a", "b"], "label": False})
    with pytest.raises(LeftOut):
        record_of(UNPAIRED, {"prompt": "q", "response_a": "a", "response_b": "b", "winner": "tie"})


def test_the_loss_equals_trls(common, tmp_path):
    """With only good replies for training, the KL is above 0 and so is not hidden by its floor."""
    tiny_transformer(tmp_path / "base", tie_word_embeddings=False)
    rows = thumbs(4)
    shuffled = datasets.Dataset.from_list(rows).shuffle(seed=42)  # as TRL does before it pairs them
    good = write_rows(tmp_path / "good.jsonl", [row | {"label": True} for row in rows])
    options = common | {"model.base": tmp_path / "base", "data.template": "plain"}
    options |= {"data.train": good, "data.val": write_rows(tmp_path / "val.jsonl", shuffled)}
    settings = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.6}
    options |= {f"kto.{name}": value for name, value in settings.items()}
    run("kto", options | {"trainer.max_steps": 2, "optim.lr": 1e-3})

    sources = (options["output_dir"] / "final", options["model.base"])
    policy, reference = map(transformers.AutoModelForCausalLM.from_pretrained, sources)
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none"}
    config = trl.KTOConfig(f"{tmp_path}/trl", per_device_train_batch_size=4, **settings)
    trainer = trl.KTOTrainer(
        policy, reference, config, train_dataset=datasets.Dataset.from_list(rows)
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    expected, found = (
        trainer.compute_loss(trainer.model.eval(), batch),
        summary(options["output_dir"]),
    )
    assert found["val/loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert 0.1 < found["val/kl"] == pytest.approx(trainer._metrics["eval"]["kl"][0], abs=1e-3)


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_it_starts_at_a_half_and_parts_good_from_bad(kto, adapter):
    run(
        "kto",
        kto | {"adapter.kind": adapter, "data.val": kto["data.train"], "trainer.max_steps": 12},
    )
    assert metrics(kto["output_dir"], "train/loss")[0] == pytest.approx(0.5, abs=1e-5)
    found = summary(kto["output_dir"])
    assert found["val/desirable_reward"] > found["val/undesirable_reward"] + 0.1


@pytest.mark.parametrize("strategy", ["ddp", "json"])
def test_ranks_and_microbatches_change_nothing(kto, two_ranks, equal_and_resumable, strategy):
    alone = {"data.batch_size": 1, "trainer.accumulate_grad_batches": 4, "data.max_tokens": 0}
    folder = equal_and_resumable("kto", kto | {"trainer.max_steps": 7}, two_ranks(strategy), alone)
    assert max(metrics(folder, "train/kl")) > 0


def test_a_step_of_one_is_refused_and_an_imbalance_is_named(kto, tmp_path, error_of, capsys):
    assert "at least 2" in error_of("kto", *flags(kto | {"data.batch_size": 1}))
    run(
        "kto",
        kto | {"data.train": write_rows(tmp_path / "x.jsonl", thumbs(6)), "trainer.max_steps": 0},
    )
    assert "--kto.desirable_weight 0.5 would" in capsys.readouterr().err
