"""`compare` shows each run's best values."""

import json

from rwkv_rlhf.cli import main
from tests.helpers import metrics, run, write_rows

METRICS = """step,epoch,seconds,val/score,val/kl,val/loss,val/stop_rate,val/monitor/true
0,0,0,1,0,nan,1,0
5,0,0,3,2,2,0.5,4
7,0,0,,,,,
10,0,0,3,9,1,0.7,
15,0,0,2,4,3,0.9,-1
"""


def compared(capsys, *arguments):
    capsys.readouterr()
    main(["compare", *map(str, arguments), "--to=null"])
    return capsys.readouterr().out


def test_the_best_follows_each_metrics_direction(tmp_path, capsys):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder, monitor in zip(folders, ("null", "val/stop_rate:min"), strict=True):
        folder.mkdir()
        (folder / "config.yaml").write_text(f"checkpoint:\n  monitor: {monitor}\n")
        (folder / "metrics.csv").write_text(METRICS)
    best = json.loads(compared(capsys, *folders, "--json"))["best"]
    assert {name: own["a"] for name, own in best.items()} == {
        "val/score": {"value": 3, "step": 5},
        "val/loss": {"value": 1, "step": 10},
        "val/kl": None,
        "val/monitor/true": {"value": 4, "step": 5},
        "val/stop_rate": None,
    }
    assert best["val/stop_rate"]["b"] == {"value": 0.5, "step": 5}
    assert "2.000 (best 3.000 at step 5)" in compared(capsys, *folders, "--metrics=val/score")


def test_values_on_earlier_validation_data_do_not_count(sft, tmp_path, capsys):
    sft |= {"trainer.max_steps": 2, "trainer.val_check_interval": 1}
    run("sft", sft | {"output_dir": tmp_path / "other"})
    run("sft", sft)
    hard = write_rows(tmp_path / "hard.jsonl", [{"prompt": "q", "completion": "ZQXJ" * 9}])
    run("sft", sft | {"data.val": hard, "trainer.max_steps": 3, "resume": "auto"})
    losses = metrics(sft["output_dir"], "val/loss")
    found = json.loads(compared(capsys, sft["output_dir"], tmp_path / "other", "--json"))
    assert losses[-1] > min(losses)
    assert found["best"]["val/loss"]["run"] == {"value": losses[-1], "step": 3}
