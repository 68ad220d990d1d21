"""What verifiers do: start workers, hang, exit, and return the wrong thing."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.helpers import ROOT, assert_same_weights, flags, run

WORKERS = """
import multiprocessing, time

def count(text):
    return sum(map(text.count, "aeiou")) - len(text) / 4

def f(completions):
    context = multiprocessing.get_context("METHOD")
    sleeper = context.Process(target=time.sleep, args=[60])
    sleeper.start()
    sleeper.terminate()
    sleeper.join(20)
    assert sleeper.exitcode == -15, "the worker outlived terminate()"
    with context.Pool(1) as pool:
        return pool.map_async(count, completions).get(60)

def zero(completions):
    return [0] * len(completions)
"""


@pytest.fixture
def reward(grpo, tmp_path):
    """Options for one step against the function `f` in that code."""

    def options(code):
        (tmp_path / "my reward.py").write_text(code)
        return grpo | {"reward.function": f"{tmp_path}/my reward.py:f", "trainer.max_steps": 1}

    return options


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_function_may_start_and_end_workers(grpo, reward, baseline, start_method):
    expected, before = (
        baseline("grpo", grpo | {"trainer.max_steps": 1}),
        multiprocessing.active_children(),
    )
    options = reward(WORKERS.replace("METHOD", start_method))
    second = options["reward.function"].removesuffix("f") + "zero"
    both = {"reward.function": f'["{options["reward.function"]}", "{second}"]'}
    run("grpo", options | both)
    assert_same_weights(grpo["output_dir"], expected)
    assert set(multiprocessing.active_children()) == set(before)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return dict.fromkeys(range(len(prompts)), 1.0)", "must return a list of numbers"),
        ("return set(range(len(prompts)))", "must return a list of numbers"),
        ("return '1' * len(prompts)", "must return a list of numbers"),
        ("return [10**400] * len(prompts)", "must return a list of numbers"),
        ("import sys; sys.exit(0)", "raised SystemExit"),
        ("yield 1 / 0", "raised ZeroDivisionError"),
        ("return (1 / 0 for _ in prompts)", "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_result_stops_the_run_and_saves(reward, error_of, body, message):
    options = reward(f"def f(prompts):\n    {body}")
    said = error_of("grpo", *flags(options), code=1)
    assert message in said and "my reward.py:f" in said
    assert (options["output_dir"] / "checkpoints/step-000000").is_dir()


def test_a_file_that_exits_as_it_is_imported_is_a_mistake(reward, error_of):
    assert "SystemExit" in error_of("grpo", *flags(reward("import sys; sys.exit(0)")))


@pytest.mark.parametrize(
    "hang",
    [
        "time.sleep(60)",
        "re.match('(a+)+$', 'a' * 60 + 'b')",  # it holds the GIL
        "multiprocessing.Process(target=time.sleep, args=[60]).start(); time.sleep(60)",
    ],
)
def test_a_function_that_hangs_is_named_at_its_timeout(reward, error_of, hang):
    code = f"import multiprocessing, re, time\ndef f():\n  try: {hang}\n  except Exception: pass"
    options, before = reward(code) | {"reward.timeout": 0.3}, multiprocessing.active_children()
    message = error_of("grpo", *flags(options), code=1)
    assert "my reward.py:f took longer than reward.timeout" in message and "step-000000" in message
    assert "my reward.py, line 3" in message and set(multiprocessing.active_children()) == set(
        before
    )


def test_a_timeout_that_is_not_reached_changes_nothing(grpo, baseline):
    grpo |= {"trainer.max_steps": 1}
    run("grpo", grpo | {"reward.timeout": 60})
    assert_same_weights(grpo["output_dir"], baseline("grpo", grpo))
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.slow
def test_a_second_ctrl_c_exits_with_130_and_leaves_no_worker(reward, tmp_path):
    code = f"""
import multiprocessing, pathlib, time
def f(prompts):
    multiprocessing.Process(target=time.sleep, args=[600]).start()
    pathlib.Path("{tmp_path}/hanging").touch()
    time.sleep(600)
"""
    command = [sys.executable, "-m", "rwkv_rlhf", "grpo", *flags(reward(code))]
    process = psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "hanging").exists() and process.poll() is None:
        time.sleep(0.02)
    (worker,) = process.children()
    try:
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C twice" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130 and not worker.is_running()
        assert "Traceback" not in process.stderr.read()
    finally:
        for left in filter(psutil.Process.is_running, (process, worker)):
            left.kill()


@pytest.mark.slow
def test_sigterm_to_all_processes_saves_though_the_function_waits_for_ever(reward, tmp_path):
    """The pool's workers die with their task, and the thread would hold up the exit."""
    code = f"""
import concurrent.futures, multiprocessing, pathlib, time
from rwkv_rlhf.rl import policy_gradient
policy_gradient._REWARD_SECONDS_AFTER_SIGNAL = 0.5

def work(seconds):
    pathlib.Path("{tmp_path}/hanging").touch()
    time.sleep(seconds)

def f(prompts):
    pool = multiprocessing.Pool(2)
    return concurrent.futures.ThreadPoolExecutor().submit(pool.map, work, [600]).result()
"""
    options = reward(code)
    command = [sys.executable, "-m", "rwkv_rlhf", "grpo", *flags(options)]
    process = subprocess.Popen(command, cwd=ROOT, start_new_session=True)
    try:
        while not (tmp_path / "hanging").exists() and process.poll() is None:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 143
        assert (options["output_dir"] / "checkpoints/step-000000").is_dir()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
