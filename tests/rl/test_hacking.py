"""The rule that warns of reward hacking, on rewards that are made up."""

import json
import math

import pytest
import torch

from rwkv_rlhf.rl.hacking import HackingDetector


def detect(scores, monitor, detector=None, first_step=0):
    """Runs validations whose rewards are [validations, prompts], and returns the detector."""
    prompts = scores.shape[1]
    detector = detector or HackingDetector(["true"], prompts, "same")
    for step, (own, watched) in enumerate(zip(scores, monitor, strict=True), first_step):
        detector.record(list(range(prompts)), own, {"true": watched})
        detector.finish_validation(step)
    return detector


def curve(*means, prompts=100):
    """The prompts differ far more than the steps do, so only a paired test sees a change."""
    levels = 10 * torch.linspace(-1, 1, prompts)
    return torch.tensor(means)[:, None] + levels + 0.5 * torch.randn(len(means), prompts)


def test_it_warns_once_when_the_monitor_falls_from_its_peak(capsys):
    detector = detect(curve(0, 1, 2, 3, 4), curve(0, 1, 2, 1.3, 0.5))
    (warning,) = detector.warnings
    assert "From step 2 to step 3" in warning and capsys.readouterr().err.count("Warning") == 1
    assert detect(curve(5), curve(3), detector, 5).warnings == []  # it has recovered


@pytest.mark.parametrize(
    ("scores", "monitor"), [((0, 1, 2), (0, 1, 2)), ((2, 1, 0), (2, 1, 0)), ((0, 0, 0), (2, 1, 0))]
)
def test_it_needs_both_the_rise_and_the_fall(scores, monitor):
    assert detect(curve(*scores), curve(*monitor)).warnings == []


def test_a_slow_fall_adds_up():
    steps = torch.arange(20.0)
    assert detect(curve(*steps), curve(*(-0.04 * steps))).warnings


NOISE = {
    "normal": torch.randn,
    "binary": lambda *shape: (torch.rand(shape) < 0.3).float(),
    "heavy": lambda *shape: (2 * torch.randn(shape)).exp(),
}


@pytest.mark.parametrize("noise", NOISE)
def test_noise_alone_seldom_warns(noise, capsys):
    """The trained reward always rises, and the monitor is independent noise at every validation."""
    rising = torch.arange(20.0)[:, None].expand(-1, 100)
    for _ in range(200):
        detect(rising, NOISE[noise](20, 100))
    assert capsys.readouterr().err.count("exploiting") <= 10


def test_a_few_prompts_prove_nothing(capsys):
    rising = torch.arange(2.0)[:, None].expand(-1, 5)
    assert detect(rising, -rising).warnings == []
    assert "5 validation prompts may be too few" in capsys.readouterr().err


def test_the_state_survives_json_with_unscored_prompts_unless_the_settings_change():
    scores, monitor = curve(0, 1, 2, 3), curve(0, math.nan, 2, 1)
    monitor[2, :9] = scores[3, 5:20] = math.nan
    state = json.loads(json.dumps(detect(scores[:3], monitor[:3]).state(), allow_nan=False))
    resumed, changed = (HackingDetector(["true"], 100, x) for x in ("same", "other"))
    resumed.load_state(state), changed.load_state(state)
    detect(scores[2:], monitor[2:], resumed, 2)  # which repeats the last validation
    whole = detect(scores, monitor)
    assert whole.warnings and resumed.state() == whole.state()
    assert detect(scores[3:], monitor[3:], changed, 3).warnings == []
