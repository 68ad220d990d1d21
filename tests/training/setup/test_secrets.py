"""A key or a password is never stored or printed, and a resume asks for it again."""

import json

import pytest
from pytorch_lightning.loggers import CSVLogger

from rwkv_rlhf.cli import main
from rwkv_rlhf.redaction import HIDDEN, hide_in_options
from tests.helpers import flags, run, summary, tiny_rwkv, write_rows
from tests.rewards.servers import serving
from tests.rewards.test_servers import completion, verdict

SECRET = "sesame-0451"


class RemoteLogger(CSVLogger):
    """Takes credentials, as Comet's and MLflow's do, and writes the hyperparameters to disk."""

    def __init__(self, save_dir, api_key, uri, fails=False):
        if fails or api_key != SECRET or SECRET not in uri:
            raise ValueError(f"cannot log in to {uri} with {api_key}")
        super().__init__(save_dir)


class ExpiredLogger(RemoteLogger):
    def log_hyperparams(self, params):
        raise RuntimeError(f"401: invalid API key {SECRET}")


def logger(**more):
    arguments = {"api_key": SECRET, "uri": f"https://me:{SECRET}@tracker.example"} | more
    return json.dumps({"class_path": f"{__file__}:RemoteLogger", "init_args": arguments})


def judge(url):
    arguments = json.dumps({"max_tokens": 9, "extra_headers": {"X-Api-Key": SECRET}})
    values = {"url": url, "model": "m", "rubric": "r", "args": arguments}
    return {f"reward.judge.{name}": value for name, value in values.items()}


def files_with_the_secret(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def test_a_run_stores_none_and_its_resume_asks_again(grpo, tmp_path, capsys, error_of):
    with serving(lambda body: completion(verdict(body, 5))) as (url, requests):
        secrets = {"trainer.logger": logger(), **judge(url)}
        run("grpo", grpo | secrets | {"trainer.max_steps": 1})
        resume = grpo | {"trainer.max_steps": 2, "resume": "auto"}
        assert SECRET not in "".join(capsys.readouterr())
        message = error_of("grpo", *flags(resume))
        assert "--trainer.logger" in message and "--reward.judge.args" in message
        run("grpo", resume | secrets)
    assert summary(grpo["output_dir"])["step"] == 2 and SECRET not in "".join(capsys.readouterr())
    assert requests[-1].body["extra_headers"] == {"X-Api-Key": SECRET}
    assert HIDDEN in next(grpo["output_dir"].rglob("hparams.yaml")).read_text()
    assert files_with_the_secret(tmp_path) == []


def test_generate_stores_none_and_prints_none_that_a_server_repeats(tmp_path, error_of):
    tiny_rwkv().save_pretrained(tmp_path / "model")
    options = {
        "model": tmp_path / "model",
        "data": write_rows(tmp_path / "prompts.jsonl", [{"prompt": "q"}]),
        "to": tmp_path / "replies.jsonl",
        "sampling.max_new_tokens": 2,
    }
    with serving(lambda body: (401, body["extra_headers"], {})) as (url, _):
        message = error_of("generate", *flags(options | judge(url)), code=1)
    assert HIDDEN in message and SECRET not in message and files_with_the_secret(tmp_path) == []


@pytest.mark.parametrize(
    "change",
    [
        {"trainer.logger": logger(fails=True)},
        {"trainer.logger": logger().replace("RemoteLogger", "ExpiredLogger")},
        {"trainer.logger": json.dumps({"class_path": "csv", "api_key": SECRET})},
        {"trainer.logger": f"[[{{password: {SECRET}}}]]"},
        {"reward.judge.args": f"[{{token: {SECRET}}}]"},
        {"reward.url": f"http://127.0.0.1:1/score?password={SECRET}"},
        {"reward.url": f"me:{SECRET}@127.0.0.1:1/score"},
        {"data.train": f"https://me:{SECRET}@files.example/prompts.jsonl"},
        {"model.base": f"https://files.example/model.pth?token={SECRET}"},
    ],
)
def test_no_error_shows_one(grpo, capsys, change):
    with pytest.raises(SystemExit):
        main(["grpo", *flags(grpo | change)])
    printed = "".join(capsys.readouterr())
    assert "Error" in printed and SECRET not in printed


def test_print_config_shows_none(grpo, capsys):
    with pytest.raises(SystemExit):
        main(["grpo", *flags(grpo | {"trainer.logger": logger()}), "--print_config"])
    printed = capsys.readouterr().out
    assert f"api_key: {HIDDEN}" in printed and SECRET not in printed
    assert "max_new_tokens: 12" in printed and "api_key_env: null" in printed


def test_which_names_are_secrets():
    secret = ["api_key", "apiKey", "key", "hf_token", "PASSWORD", "Authorization", "client_secret"]
    secret += ["secretkey", "accesskey", "api_keys", "API_KEY_1", "jwt"]
    harmless = ["max_tokens", "eos_token", "monkey", "author", "experiment_key", "monitor_key"]
    found = hide_in_options(dict.fromkeys(secret + harmless, "x"), "reward.judge.args")
    assert [name for name, value in found.items() if value == HIDDEN] == secret
    assert hide_in_options({"key": 1.0}, "reward.attribute_weights") == {"key": 1.0}


def test_which_values_are_secrets_whatever_their_name():
    secret = [
        [f"Authorization: Bearer {SECRET}"],
        [["Authorization", SECRET]],
        f"host=db user=me password={SECRET}",
        f"postgresql://me:a/{SECRET}@localhost/db",
        f"https://hooks.slack.com/services/T0/B0/{SECRET}",
    ]
    for value in secret:
        assert SECRET not in str(hide_in_options({"given": value}, "trainer.logger"))
    for value in [
        "Basic training",
        "sk-learn-baseline-run-1",
        "http://localhost:80/a@b",
        ["a", "b"],
    ]:
        assert hide_in_options({"given": value}, "trainer.logger") == {"given": value}
