"""Prints the demo's closing table, which compares replies before and after training."""

from statistics import mean

from rwkv_rlhf import console
from rwkv_rlhf.data import demo
from rwkv_rlhf.generation.policy import Policy
from rwkv_rlhf.options.run import RunOptions


def print_before_and_after(options: RunOptions) -> None:
    """Prints replies of the demo's base model and its trained model, side by side.

    Each reply is scored by the rule that generated the demo's synthetic preferences.
    """
    prompts = demo.questions(200, seed=1)
    models = {"Before": f"{options.model.base}", "After": f"{options.output_dir}/final"}
    replies = {name: _replies(source, prompts) for name, source in models.items()}
    scores = {name: list(map(demo.true_score, texts)) for name, texts in replies.items()}
    rows = [
        (prompt, *(f"{replies[name][row]} ({scores[name][row]:+})" for name in models))
        for row, prompt in enumerate(prompts[:5])
    ]
    rows.append(
        (f"Mean of {len(prompts)}", *(f"{mean(points):+.2f}" for points in scores.values()))
    )
    title = "Replies, and their points by the true rule (at most +3), which training never saw"
    console.out.print(console.table(("Customer", *models), rows, title))


def _replies(source: str, prompts: list[str]) -> list[str]:
    policy = Policy.from_pretrained(source, device="cpu")
    return [reply.text for (reply,) in policy.generate(prompts, max_new_tokens=80, seed=0)]
