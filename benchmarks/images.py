"""Benchmarks image input: accuracy on scikit-learn's digits, and sharing an image among replies."""

import random
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import PIL.Image
import torch
from sklearn.datasets import load_digits

from benchmarks.common import interleaved, report
from rwkv_rlhf import RWKV, Policy, train
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.log_probs import response_log_probs
from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.packing import TokenKind, span
from rwkv_rlhf.support.image_tokens import placeholder_tokens
from rwkv_rlhf.support.images import as_image

QUESTION, HELD_OUT = "Which digit?", 297
OPTIONS = {
    "model": {"tokenizer": "bytes", "width": 64, "vision": "scratch", "image_size": 32},
    "data.batch_size": 32,
    "optim.lr": 2e-3,
    "trainer.max_epochs": 8,
    "trainer.enable_progress_bar": False,
}


def digits() -> list[tuple[str, int]]:
    """Returns scikit-learn's digit images as (image, digit) pairs, in the dataset's order."""
    data = load_digits()
    pictures = (PIL.Image.fromarray((grid * 255 / 16).astype(np.uint8)) for grid in data.images)
    return [(as_image(x).source, int(y)) for x, y in zip(pictures, data.target, strict=True)]


def sft_accuracy(pairs: list[tuple[str, int]], folder: Path) -> tuple[float, float]:
    """Trains a tiny model to name digits, and returns two accuracies on held-out images.

    The first uses the true images. The second is a control, with the images shuffled.
    """
    rows = [{"prompt": QUESTION, "image": image, "response": f"{digit}"} for image, digit in pairs]
    options = OPTIONS | {"output_dir": folder / "sft", "data.val_fraction": 0}
    options["data.cache_dir"] = folder / "cache"
    policy = Policy.from_pretrained(
        train("sft", options=options, train_data=rows[:-HELD_OUT]).final
    )
    images, answers = zip(*pairs[-HELD_OUT:], strict=True)

    def accuracy(shown: list[str]) -> float:
        prompts = [[{"role": "user", "content": QUESTION, "images": [image]}] for image in shown]
        groups = policy.generate(prompts, temperature=0, max_new_tokens=8)
        return mean(x[0].text == f"{digit}" for x, digit in zip(groups, answers, strict=True))

    return accuracy(list(images)), accuracy(random.Random(0).sample(images, len(images)))


def reward_accuracy(pairs: list[tuple[str, int]], folder: Path) -> float:
    """Trains a reward model from the SFT model, and returns its held-out accuracy.

    Each pair compares an image's true digit with a wrong one.
    """
    rng, rows = random.Random(0), []
    for image, digit in pairs:
        captions = {"chosen": f"{digit}", "rejected": f"{(digit + rng.randrange(1, 10)) % 10}"}
        rows.append({"prompt": QUESTION, "image": image} | captions)
    options = OPTIONS | {"model": {"base": folder / "sft/final"}, "output_dir": folder / "rm"}
    options |= {"data.cache_dir": folder / "cache", "trainer.max_epochs": 4}
    run = train("rm", options=options, train_data=rows[:-HELD_OUT], val_data=rows[-HELD_OUT:])
    return run.summary["val/accuracy"]


def forking() -> list[tuple[str, float, float]]:
    """Times a forward and backward pass of 8 replies that share one image, and that do not.

    The model is RWKV-7 at the 0.1B size, with the small vision encoder.
    """
    model = RWKV(Architecture.new(65536, 7, 12, 768))
    model.attach_vision(Vision.new("scratch", 128, None, 768))
    rng = np.random.default_rng(0)
    replies = [span(rng.integers(1, 65000, 32), TokenKind.RESPONSE) for _ in range(8)]

    def example(responses: list) -> Example:
        image = as_image(PIL.Image.fromarray(rng.integers(256, size=(128, 128, 3), dtype=np.uint8)))
        prompt = span([0, *placeholder_tokens(image.digest, 256)], TokenKind.PROMPT)
        return Example(prompt, tuple(responses), images={image.digest: image})

    def step(examples: list[Example]):
        return lambda: response_log_probs(model, examples, torch.device("cpu")).sum().backward()

    # Eight pictures share nothing, and so cost what eight copies of one would without forking.
    separate = [example([reply]) for reply in replies]
    seconds = interleaved({"forked": step([example(replies)]), "separate": step(separate)}, 5)
    return [(name, value, seconds["separate"] / value) for name, value in seconds.items()]


def main() -> None:
    pairs, start = digits(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        accuracy, shuffled = sft_accuracy(pairs, Path(folder))
        middle = time.perf_counter()
        preferred = reward_accuracy(pairs, Path(folder))
    rows = [
        ("SFT", accuracy, round(middle - start)),
        ("SFT, with the images shuffled", shuffled, ""),
        ("Reward model", preferred, round(time.perf_counter() - middle)),
    ]
    report("Held-out digits", ("Model", "Accuracy", "Seconds"), rows)
    report("8 replies of 32 tokens, 1 image of 256", ("Batch", "Seconds", "Speed"), forking())


if __name__ == "__main__":
    main()
