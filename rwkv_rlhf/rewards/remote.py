"""Gets rewards from an HTTP server that speaks OpenRLHF's protocol, with one request per reply."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.generation import Episode, Reply, Request
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.answers.answer_column import AnswerColumn
from rwkv_rlhf.rewards.http_client import HttpClient, read_key
from rwkv_rlhf.rewards.source import CallContext, RewardSource
from rwkv_rlhf.support import event_loop
from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text.image_marks import decode_with_marks, map_images
from rwkv_rlhf.text.messages import as_json


class ServerReward(RewardSource):
    """Scores each reply by posting it to a remote reward server.

    The request holds the templated text that the policy saw (`query`, `prompts`), the correct
    answer (`labels`), and the prompt and reply without the chat template (`records`).
    """

    short_name, overlaps_generation = "server", True

    def __init__(self, url: str, options: RewardOptions, columns: Sequence[str]) -> None:
        key = read_key(options.api_key_env, "reward.api_key_env")
        self.name, self.client = url, HttpClient(url, "reward.url", key, options)
        self.answer_column = AnswerColumn(options.answer_column, columns)

    async def __call__(self, requests: Sequence[Request], context: CallContext) -> list[Any]:
        pairs = [(request, reply) for request in requests for reply in request.replies]
        return await event_loop.gather(self._score(*pair, context) for pair in pairs)

    async def _score(self, request: Request, reply: Reply, context: CallContext) -> Any:
        assert context.tokenizer
        prompt = reply.prompt_tokens if isinstance(reply, Episode) else request.tokens
        label = self.answer_column.cell(request.record)
        record = as_record(replace(request, replies=[reply]))
        # Images are sent inline, because the server does not open local paths.
        asked = map_images(record.prompt, lambda image: Image(image.as_data_uri()))
        answer = await self.client.post(
            {
                "query": [decode_with_marks([*prompt, *reply.token_ids], context.tokenizer)],
                "prompts": [decode_with_marks([*prompt], context.tokenizer)],
                "labels": [label],
                "records": [{"prompt": as_json(asked), "responses": [as_json(*record.responses)]}],
            }
        )
        match answer:
            case {"rewards": [int() | float() | None as reward] | (int() | float() as reward)}:
                pass
            case _:
                raise RewardError(
                    f"{self.name} must answer with one number in `rewards`, and sent "
                    f"{self.client.quote(answer)}."
                )
        logs = answer.get("extra_logs")
        for name, values in logs.items() if isinstance(logs, dict) else ():
            for value in values if isinstance(values, list) else [values]:
                if isinstance(value, Real):
                    context.log_metric(name, float(value))
        return reward
