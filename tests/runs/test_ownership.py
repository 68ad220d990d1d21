"""Nothing that a run did not write is ever deleted or replaced."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf import RWKV, train
from rwkv_rlhf.cli import main
from tests.helpers import flags, run, saved, summary, tiny_reward_model, tiny_rwkv
from tests.ranks import Ranks


def put(path, data=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_project_folder_as_output_dir(rm, tmp_path, monkeypatch, error_of):
    base = put(tmp_path / "project/checkpoints/base.pth", rm["model.base"].read_bytes())
    config = put(tmp_path / "project/config.yaml", b"seed: 1\n")
    monkeypatch.chdir(config.parent)
    rm |= {"model.base": "checkpoints/base.pth", "output_dir": ".", "resume": "auto"}
    before = contents(config.parent)
    assert "did not write there: config.yaml" in error_of("rm", "--config=config.yaml", *flags(rm))
    assert contents(config.parent) == before

    config.rename("mine.yaml")
    run("rm", rm)
    (base.parent / "step-000008").rename(base.parent / "best")
    kept = contents(base.parent / "best") | {base: before[base]}
    run("rm", rm | {"resume": None, "overwrite": True})
    assert kept.items() <= contents(config.parent).items()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_never_held_a_run(sft, error_of, overwrite):
    thesis = put(sft["output_dir"] / "final/thesis.docx")
    message = error_of("sft", *flags(sft | {"overwrite": overwrite}))
    assert str(thesis) in message and "earlier run" not in message
    assert contents(sft["output_dir"]) == {thesis: b"mine"}


def test_a_checkpoint_that_the_user_added_to_is_not_pruned(sft):
    sft |= {"checkpoint.every": 2, "checkpoint.keep": 1, "checkpoint.keep_best": False}
    run("sft", sft | {"trainer.max_steps": 2})
    put(sft["output_dir"] / "checkpoints/step-000002/state/notes.txt")
    run("sft", sft | {"resume": "auto"})
    names = sorted(path.name for path in (sft["output_dir"] / "checkpoints").iterdir())
    assert names == ["step-000002", "step-000008"]


def test_the_only_weights_of_a_failed_run_outlast_resume_auto(sft, error_of):
    run("sft", sft)
    folder = sft["output_dir"]
    shutil.rmtree(folder / "checkpoints")
    assert "holds an earlier run" in error_of("sft", *flags(sft | {"resume": "auto"}))
    assert (folder / "final").is_dir()


def test_a_marker_that_outlived_its_run_claims_nothing(sft, error_of):
    run("sft", sft | {"trainer.max_steps": 1})
    for path in sft["output_dir"].glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    mine = [put(sft["output_dir"] / name, b"seed: 1") for name in ("config.yaml", "metrics.csv")]
    message = error_of("sft", *flags(sft | {"resume": "auto", "overwrite": True}))
    assert all(str(path) in message and path.read_bytes() == b"seed: 1" for path in mine)


def test_checkpoints_may_lie_behind_a_link(sft, tmp_path):
    sft["output_dir"].mkdir()
    (tmp_path / "scratch").mkdir()
    (sft["output_dir"] / "checkpoints").symlink_to(tmp_path / "scratch")
    run("sft", sft | {"trainer.max_steps": 2})
    run("sft", sft | {"resume": "auto"})
    assert (tmp_path / "scratch/step-000008").is_dir() and summary(sft["output_dir"])["step"] == 8


def test_a_copied_checkpoint_takes_nothing_from_its_new_neighbours(sft, tmp_path):
    run("sft", sft | {"checkpoint.every": 2, "checkpoint.keep": 9})
    copy = shutil.copytree(
        sft["output_dir"] / "checkpoints/step-000002", sft["output_dir"] / "kept/two"
    )
    run("sft", sft | {"resume": copy, "overwrite": True, "trainer.max_steps": 3})
    assert [path.name for path in (sft["output_dir"] / "checkpoints").iterdir()] == ["step-000003"]
    assert copy.is_dir()


def test_a_run_of_release_1_is_known_by_its_contents(fixtures, sft, error_of):
    folder = shutil.copytree(fixtures / "release-1/runs/rm_lora", sft["output_dir"])
    assert "holds an earlier run" in error_of("sft", *flags(sft))
    samples = put(folder / "samples.jsonl")
    run("sft", sft | {"overwrite": True})
    assert not (folder / "final/adapter").exists() and samples.read_bytes() == b"mine"


def hang_with_a_worker(options):
    def hang(*_):
        if not (worker := os.fork()):
            time.sleep(60)
            os._exit(0)
        (options["output_dir"] / "started").write_text(f"{worker}")
        time.sleep(60)

    train("sft", options=options, callbacks=LambdaCallback(on_train_start=hang))


def test_a_second_live_run_is_refused_and_a_dead_one_blocks_nothing(sft, error_of):
    started = sft["output_dir"] / "started"
    with Ranks(1) as first:
        first.start(hang_with_a_worker, sft)
        while not (started.exists() and started.read_text()) and not first.pipes[0].poll(0.02):
            pass
        for again in ({}, {"overwrite": True}, {"resume": "auto"}):
            assert "Another run is using" in error_of("sft", *flags(sft | again))
    try:
        run("sft", sft | {"resume": "auto"})
    finally:
        os.kill(int(started.read_text()), signal.SIGKILL)


def test_an_export_replaces_only_an_export(tmp_path, error_of):
    tiny_rwkv(4).save_pretrained(tmp_path / "model")
    command = ["export", f"--model={tmp_path}/model", "--overwrite"]
    with (theirs := tmp_path / "base.pth").open("wb") as file:
        torch.save(dict(tiny_rwkv().state_dict()), file)
    put(tmp_path / "hub/config.json", b'{"model_type": "rwkv", "transformers_version": "4"}')
    before = contents(tmp_path)
    assert "did not write" in error_of(*command, f"--to={theirs}")
    assert "did not write" in error_of(*command, f"--to={tmp_path}/hub", "--layout=transformers")
    assert contents(tmp_path) == before
    torch.save(
        {f"blocks.{n}.att.time_state": torch.ones(2, 8, 8) for n in range(2)}, tmp_path / "s.pt"
    )
    for _ in range(2):
        main([*command, f"--model={theirs}", f"--state={tmp_path}/s.pt", f"--to={tmp_path}/7.pth"])
        main([*command, f"--to={tmp_path}/out.pth"])
        main([*command, f"--to={tmp_path}/out", "--layout=transformers"])
    assert RWKV.from_pretrained(tmp_path / "out").emb.weight.equal(
        torch.load(tmp_path / "out.pth")["emb.weight"]
    )


def test_clearing_the_cache_leaves_what_is_not_ours(dpo, capsys):
    run("dpo", dpo | {"trainer.max_steps": 0})
    cache = dpo["data.cache_dir"]
    mine = [
        put(cache / name)
        for name in ("notes.txt", f"{'0' * 32}/photo.png", "reference-1.safetensors")
    ]
    main(["cache", f"--cache_dir={cache}", "--clear"])
    assert "Removed 3." in capsys.readouterr().out and set(contents(cache)) == set(mine)
    run("dpo", dpo | {"trainer.max_steps": 0, "overwrite": True})


FOREIGN = """
    config.yaml metrics.csv summary.json samples.jsonl curves.png notes.txt eval.html out.pth
    final/thesis.docx final/config.json final/tokenizer.json final/adapter/README.md last_good/a
    checkpoints/base.pth checkpoints/.gitignore checkpoints/best/checkpoint.json
    checkpoints/step-2/a checkpoints/step-000001/notes.txt checkpoints/step-000003
    checkpoints/step-000002/model/notes.txt .final.old/a .final.partial .config.yaml.partial
    logs/a export/config.json export/model.safetensors
""".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", range(10))
def test_no_command_ever_changes_a_foreign_file(sft, grpo, dpo, tmp_path, seed):
    rng, folder, foreign = random.Random(seed), sft["output_dir"], {}
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    saved(tiny_rwkv(4), tmp_path / "4.pth")

    def training(name, options):
        chosen = {"trainer.max_steps": rng.randint(1, 3), "checkpoint.every": 1}
        chosen |= {"checkpoint.keep": rng.randint(1, 2), "overwrite": rng.random() < 0.6}
        chosen |= {"resume": rng.choice([None, "auto", "auto", folder / "checkpoints/step-000001"])}
        return [name, *flags(options | chosen)]

    export = ["export", f"--model={tmp_path}/4.pth", "--overwrite"]
    commands = [
        *[lambda: training("sft", sft)] * 4,
        lambda: training("grpo", grpo),
        lambda: [*export, f"--to={folder}/out.pth"],
        lambda: [
            *export,
            f"--to={folder}/{rng.choice(['export', 'final', '.'])}",
            "--layout=transformers",
        ],
        lambda: [
            "eval",
            f"--model={tmp_path}/rm",
            f"--data={dpo['data.val']}",
            f"--report={folder}/eval.html",
        ],
        lambda: ["cache", f"--cache_dir={folder}", "--clear"],
    ]
    run("sft", sft | {"trainer.max_steps": 1}) if seed % 2 else folder.mkdir()
    succeeded = 0
    for _ in range(8):
        path = folder / rng.choice(FOREIGN)
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            foreign[path] = put(path, rng.randbytes(9)).read_bytes()
        with suppress(SystemExit):
            main(rng.choice(commands)())
            succeeded += 1
        assert foreign.items() <= contents(folder).items()
        if foreign and rng.random() < 0.4:  # as the messages advise
            (moved := rng.choice(sorted(foreign))).unlink()
            del foreign[moved]
            with suppress(OSError):
                os.removedirs(moved.parent)
    assert succeeded
