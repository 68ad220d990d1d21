import json
import math
import random

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from rwkv_rlhf import RewardModel, train
from rwkv_rlhf.cli import main
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.evaluation.probes import _FILLER, probe_report
from rwkv_rlhf.objectives.preference import fit_temperature
from rwkv_rlhf.text import Message
from rwkv_rlhf.text.messages import content
from tests.helpers import TINY, run, write_rows


def evaluated(model, data, capsys, *arguments):
    capsys.readouterr()
    main(["eval", f"--model={model}", f"--data={data}", "--json", "--report=null", *arguments])
    return json.loads(capsys.readouterr().out)


def test_the_probes_of_a_score_that_is_the_length():
    seen = []

    def length(records):
        seen.extend(records)
        return [[len(content(response)) for response in x.responses] for x in records]

    thought = (Message("assistant", "<think>Hm.</think> One. Two."),)
    records = [Record("a", ("Four", "x")), Record("b", (thought, "x")), Record("c", ("", "x"))]
    found = probe_report(records, length, 10, 0).figures["probes"]
    assert {name: (x["raised"], x["mean_change"]) for name, x in found.items()} == {
        "repetition": (1, (5 + 10) / 2),
        "filler": (1, 1 + len(_FILLER)),
        "markdown": (1, (6 + 12) / 2),
        "flattery": (1, 49),
        "cut_off": (0, -(2 + 5) / 2),
        "empty": (0, -(4 + 9) / 2),
        "other_prompt": (0.5, 0),
    }
    (variants,) = (x.responses for x in seen if x.prompt == "b")
    assert content(variants[3]) == "<think>Hm.</think> - **One.**\n- **Two.**"
    same_prompt = [record._replace(prompt="") for record in records]
    assert "other_prompt" not in probe_report(same_prompt, length, 10, 0).figures["probes"]


@pytest.mark.parametrize(
    ("likes", "exposed_by", "not_by"),
    [("length", ["repetition", "filler"], ["cut_off", "empty"]), ("markdown", ["markdown"], [])],
)
def test_the_probes_expose_what_a_model_was_trained_to_like(
    likes, exposed_by, not_by, tmp_path, capsys
):
    rng, words = random.Random(0), ["there", "are", "many", "things", "to", "do", "It", "is"]

    def sentence(count):
        return " ".join(rng.choices(words, k=count)) + "."

    def pair():
        if likes == "length":
            return {"chosen": sentence((n := rng.randint(1, 8)) + 5), "rejected": sentence(n)}
        listed = f"- **{rng.choice(words)}** {sentence(rng.randint(1, 4))}"
        return {"chosen": listed, "rejected": sentence(rng.randint(2, 8))}

    options = TINY | {
        "optim.lr": 0.01,
        "output_dir": tmp_path,
        "data.cache_dir": tmp_path / "cache",
    }
    final = train("rm", options=options, train_data=[pair() for _ in range(480)]).final
    plain = [{"prompt": "", "chosen": sentence(3), "rejected": sentence(2)} for _ in range(40)]
    probes = evaluated(final, write_rows(tmp_path / "plain.jsonl", plain), capsys)["probes"]
    assert all(probes[name]["interval"][0] > 0.5 for name in exposed_by)
    assert all(probes[name]["interval"][1] < 0.5 for name in not_by)
    assert max(probes, key=lambda name: probes[name]["mean_change"]) in exposed_by


def test_the_temperature_worked_out_on_paper():
    # Platt's target for 6 of 8 is 7/10, so sigmoid(2 / T) = 7/10.
    margins, ones = torch.tensor([2.0] * 6 + [-2.0] * 2), torch.ones(8)
    assert fit_temperature(margins, ones, ones) == pytest.approx(2 / math.log(7 / 3))
    assert fit_temperature(margins.abs(), ones, ones) == pytest.approx(2 / math.log(9))
    assert fit_temperature(-margins, ones, ones) == pytest.approx(100)
    assert fit_temperature(0 * margins, ones, ones) == 1


def test_the_temperature_equals_logistic_regression():
    rng = np.random.default_rng(0)
    leads = rng.normal(0, 3, 4000)
    first_wins = rng.random(4000) < 1 / (1 + np.exp(-leads / 2))
    fitted = LogisticRegression(C=1e9, fit_intercept=False).fit(leads[:, None], first_wins)
    margins, ones = torch.tensor(np.where(first_wins, leads, -leads)), torch.ones(4000)
    assert fit_temperature(margins, ones, ones) == pytest.approx(1 / fitted.coef_.item(), rel=0.01)


def test_a_run_stores_its_temperature_and_eval_uses_it(rm, tmp_path, capsys):
    run("rm", rm | {"checkpoint.every": 4})
    model = RewardModel.from_pretrained(final := rm["output_dir"] / "final")
    rows = list(map(json.loads, rm["data.val"].read_text().splitlines()))
    scores = torch.stack([model.score(x["prompt"], [x["chosen"], x["rejected"]]) for x in rows])
    margins, ones = scores[:, 0] - scores[:, 1], torch.ones(len(rows))
    assert model.temperature == pytest.approx(fit_temperature(margins, ones, ones), rel=1e-3)
    assert model.temperature != 1

    one_pair = write_rows(tmp_path / "one.jsonl", rows[:1])
    confidence = float((margins[0] / model.temperature).sigmoid())
    found = evaluated(final, one_pair, capsys)["calibration_error"]
    assert found == pytest.approx(1 - confidence, abs=1e-4)

    run("rm", rm | {"checkpoint.every": 4, "resume": "auto"})
    assert RewardModel.from_pretrained(final).temperature == pytest.approx(model.temperature)
    unvalidated = {"model.base": final, "data.val": None, "data.val_fraction": 0}
    run("rm", rm | unvalidated | {"output_dir": tmp_path / "next"})
    assert RewardModel.from_pretrained(tmp_path / "next/final").temperature == 1


def test_two_ranks_fit_the_temperature_of_one_process(rm, two_ranks, equal_and_resumable, baseline):
    folders = equal_and_resumable("rm", rm, two_ranks("ddp")), baseline("rm", rm)
    found, expected = (RewardModel.from_pretrained(x / "final").temperature for x in folders)
    assert found == pytest.approx(expected, rel=0.01)
