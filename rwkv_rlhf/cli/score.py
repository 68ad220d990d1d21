"""`rwkv-rlhf score`"""

import json

from rwkv_rlhf import console
from rwkv_rlhf.cli.device import best_device
from rwkv_rlhf.data.records import read_records
from rwkv_rlhf.data.schemas import Record, scorable
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.tools import ScoreOptions
from rwkv_rlhf.tasks.reward_model import RewardModel
from rwkv_rlhf.text import as_text
from rwkv_rlhf.text.messages import content


def score(options: ScoreOptions) -> None:
    if bool(options.data) == bool(options.response):
        raise UserError("Give --response TEXT (once for each response), or else --data FILE.")
    if options.data:
        records = read_records(options.data, scorable)
    else:
        records = [Record(as_text(options.prompt), tuple(map(as_text, options.response)))]
    model = RewardModel.from_pretrained(options.model).to(best_device(options.device))
    scores = [each.tolist() for each in model.score_records(records, options.normalize)]
    if options.json:
        for each in scores:
            print(json.dumps({"scores": each}))
        return
    rows = [
        (number, value, content(response))
        for number, (record, values) in enumerate(zip(records, scores, strict=True), 1)
        for response, value in zip(record.responses, values, strict=True)
    ]
    console.out.print(console.table(("Record", "Score", "Response"), rows))
