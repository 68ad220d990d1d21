import io
import json
import subprocess
import sys

import pytest
import torch
import yaml

from rwkv_rlhf import UserError
from rwkv_rlhf.cli import main
from rwkv_rlhf.cli.commands import command_options
from rwkv_rlhf.data import demo
from rwkv_rlhf.methods.ppo.options import PPORunOptions
from rwkv_rlhf.options.config_file import read_config_file
from rwkv_rlhf.options.parsing import parse
from rwkv_rlhf.support import bundled
from tests.helpers import ROOT, tiny_reward_model, tiny_rwkv, write_rows


def printed_config(capsys, *arguments):
    with pytest.raises(SystemExit):
        main([*arguments, "--print_config"])
    out, err = capsys.readouterr()
    return yaml.safe_load(out), err


def test_a_parse_leaves_nothing_behind_for_the_next(tmp_path):
    (config := tmp_path / "run.yaml").write_text("sampling: {stop: [x]}")
    first = parse("ppo", PPORunOptions, [f"--config={config}", "--seed=7"])
    first.sampling.stop_tokens.append(1)
    read_config_file(str(config))["sampling"]["stop"].append("y")
    with pytest.raises(UserError, match="seed"):
        parse("ppo", PPORunOptions, ["--print_config", "--seed=many"])
    assert parse("ppo", PPORunOptions, []) == PPORunOptions()
    assert read_config_file(str(config)) == {"sampling": {"stop": ["x"]}}
    config.write_text("sampling: {stop: [z]}")
    assert parse("ppo", PPORunOptions, [f"--config={config}"]).sampling.stop == ["z"]


def test_the_demo_runs_only_without_config_and_data(capsys):
    config, said = printed_config(capsys, "rm", "--seed", "3")
    assert "demo" in said and config["model"]["tokenizer"] == "bytes" and config["seed"] == 3
    config, said = printed_config(capsys, "rm", "--data.train=mine.csv")
    assert not said and config["model"]["tokenizer"] is None


@pytest.mark.parametrize("command", ["sft", "rm", "dpo", "ppo", "grpo"])
def test_a_demo_takes_one_device(capsys, command):
    assert printed_config(capsys, command)[0]["trainer"]["devices"] == 1


@pytest.mark.parametrize(
    "path", sorted(bundled.folder("configs").glob("*.yaml")), ids=lambda x: x.name
)
def test_every_config_parses(path):
    name = path.name.partition("_")[0]
    assert parse(name, command_options()[name], ["--config", str(path)]).output_dir


def test_the_demo_files_are_what_the_rule_makes():
    for name, text in demo.files().items():
        assert bundled.resolve(f"bundled:demo/{name}").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mr"], "not a command"),
        (["rm", "--optim.lrr", "1"], "Did you mean optim.lr?"),
        (["rm", "--batch_size", "1"], "Did you mean data.batch_size?"),
        (["rm", "--learning_rate", "1"], "Did you mean optim.lr? That is what TRL calls"),
        (["grpo", "--num-generations=4"], "Did you mean grpo.samples?"),
        (["dpo", "--beta=1"], "Did you mean dpo.beta?"),
        (["grpo", "--beta=1"], "Did you mean grpo.kl_coef?"),
        (["rm", "--optim.lr", "fast"], "optim.lr cannot be fast"),
        (["rm", "--optim.lr", "-1"], "optim.lr cannot be -1.0. It must be greater than or equal"),
        (["rm", "--optim.lr", ".nan"], "optim.lr cannot be nan. It must be a finite number"),
        (["rm", "--rm.padding", "left"], "'skip', 'embed'"),
        (["rm", "--config", "absent.yaml"], "bundled:rm_scratch.yaml"),
        (["rm", "--config", "bundled:rm_scratch.yaml"], "--data.train"),
        (["score", "--response", "a"], "model"),
        (["score", "--model", "absent", "--response", "a"], "absent does not exist"),
    ],
)
def test_mistakes(error_of, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)  # a run locks its default folder
    assert message in error_of(*arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  trian: a", "data.trian in"),
        ("data: {val: a}\ndata: {train: b}", "line 2: data is there twice"),
        ("optim:\n  # lr: 1", "--data.train"),
        ("data:\n\ttrain: a", "line 2"),
        ("- a", "must hold options"),
        ("format_version: 2", "format_version"),
    ],
)
def test_mistakes_in_a_config(tmp_path, error_of, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in error_of("rm", "--config", tmp_path / "config.yaml")


@pytest.mark.parametrize("argument", ["--help", "--no.such=1"])
def test_options_are_read_without_heavy_imports(argument):
    code = (
        "import atexit, sys; from rwkv_rlhf.cli import main; "
        "heavy = {'torch', 'deepspeed', 'transformers', 'datasets'}; "
        "atexit.register(lambda: print(heavy & {*sys.modules})); "
        f"main(['rm', '{argument}'])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("set()\n") and "Traceback" not in done.stderr


def test_score(tmp_path, capsys):
    model, texts = tiny_reward_model(), ["007", "null", "[bold]x: {y}\x1b[2J 🙂"]
    model.save_pretrained(tmp_path / "rm")
    command = ["score", "--model", str(tmp_path / "rm")]
    for prompt in texts:
        arguments = [*command, "--prompt", prompt, *(f"--response={text}" for text in texts)]
        main([*arguments, "--json"])
        assert json.loads(capsys.readouterr().out) == {
            "scores": model.score(prompt, texts).tolist()
        }
    main(arguments)
    assert "[bold]x: {y}\\x1b[2J" in capsys.readouterr().out

    rows = [{"prompt": "p", "response": "a"}, {"chosen": "a", "rejected": "b"}]
    main([*command, "--data", str(write_rows(tmp_path / "rows.jsonl", rows)), "--json"])
    scores = [json.loads(line)["scores"] for line in capsys.readouterr().out.splitlines()]
    assert scores[0] == pytest.approx(model.score("p", "a").tolist(), abs=1e-5)
    assert scores[1] == pytest.approx(model.score("", ["a", "b"]).tolist(), abs=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_score_eval_and_chat_in_half_precision(tmp_path, capsys, monkeypatch, dtype):
    model = tiny_reward_model()
    model.save_pretrained(tmp_path / "rm")
    model.rwkv.save_pretrained(tmp_path / "policy")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "p", "chosen": "a", "rejected": "b"}])
    common = [f"--model={tmp_path}/rm", f"--data={data}", "--json", f"--dtype={dtype}"]
    main(["score", *common])
    scores, exact = (
        json.loads(capsys.readouterr().out)["scores"],
        model.score("p", ["a", "b"]).tolist(),
    )
    assert scores == pytest.approx(exact, abs=0.1) and scores != pytest.approx(exact, abs=1e-6)

    short = "--sampling.max_new_tokens=3"
    policies = [f"--{side}={tmp_path}/policy" for side in ("policy", "baseline")]
    main(["eval", *common, *policies, short, "--report=null"])
    assert json.loads(capsys.readouterr().out)["kl"] == pytest.approx(0, abs=0.2)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    main(["chat", f"--model={tmp_path}/policy", f"--dtype={dtype}", short, "--seed=0"])
    assert capsys.readouterr().out.strip()


def test_export_refuses_to_lose_anything(tmp_path, error_of):
    model = tiny_rwkv()
    model.emb.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "model")
    command = ["export", f"--model={tmp_path}/model", f"--to={tmp_path}/out.pth"]
    assert "emb.weight is not finite" in error_of(*command, "--dtype=float16")
    main([*command, "--dtype=bfloat16"])
    assert torch.load(tmp_path / "out.pth")["blocks.0.att.v1"].dtype == torch.bfloat16
    assert "--overwrite" in error_of(*command)
    assert ".pth" in error_of(*command, "--to=out.gguf")


def test_chat_answers_each_line_and_forgets_on_request(tmp_path, capsys, monkeypatch):
    model = tiny_rwkv()
    model.head.weight.data[128:] = model.head.weight.data[:33] = 0  # so that it says ASCII
    model.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nHi\n/reset\nHi\n"))
    sampling = ["--sampling.top_k=5", "--sampling.max_new_tokens=9", "--seed=1"]
    main(["chat", f"--model={tmp_path}/model", *sampling])
    first, second, again = capsys.readouterr().out.splitlines()
    assert len(first) == 9 and first == again != second


def test_doctor(capsys):
    main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["torch"] == torch.__version__
    assert "native CPU kernel, within" in report["kernels"]["WKV-7, float32, cpu"]
    assert [name.split()[0] for name in report["timings"] if " on cpu" in name] == [
        "cpu",
        "chunked",
    ]
    assert all(
        taken.endswith(" ms") for name, taken in report["timings"].items() if " on cpu" in name
    )


def test_help_shows_the_main_options_first_and_no_type_annotations(capsys):
    with pytest.raises(SystemExit):
        main(["rm", "--help"])
    shown = capsys.readouterr().out
    assert shown.index("--model.base") < shown.index("--data.train") < shown.index("--optim.betas")
    assert not any(noise in shown for noise in ("type:", "Optional[", "Union[", "<class"))


def test_a_stored_config_that_names_fsdp2_is_migrated(tmp_path, error_of):
    (path := tmp_path / "config.yaml").write_text("format_version: 1\ntrainer: {strategy: fsdp2}")
    assert parse("ppo", PPORunOptions, ["--config", str(path)]).trainer.strategy == "fsdp"
    assert "fsdp" in error_of("rm", "--trainer.strategy=fsdp2").replace("fsdp2", "")
