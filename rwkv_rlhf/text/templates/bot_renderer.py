"""The `bot` template, in which newer G1 models are also served.

    <end>System✿…✿\\nUser✿…✿\\nBot✿    then    `…✿<end>`

Only `✿` marks turns, so no message may hold one. A typed `✿` is shown as the similar `❀`. In the
JSON of a tool call or definition it is escaped instead, which keeps the value.
"""

from typing import ClassVar

from rwkv_rlhf.text.messages import Message
from rwkv_rlhf.text.templates.renderer import Ending
from rwkv_rlhf.text.templates.rwkv_renderer import RWKVRenderer, message_text
from rwkv_rlhf.text.transcripts import BOT_MARK

TYPED_MARK, ESCAPED_MARK = "❀", "\\u273f"


class BotRenderer(RWKVRenderer):
    """A renderer for the `User✿…✿` template. Reasoning and tools are written as in `chat`."""

    speakers: ClassVar = {"system": "System✿", "user": "User✿", "assistant": "Bot✿"}
    gap = ""

    @property
    def stop_strings(self) -> list[str]:
        return [BOT_MARK]

    def without_template(self, reply: str) -> str:
        return reply.rstrip().removesuffix(BOT_MARK)

    def as_reply_text(self, text: str) -> str:
        return text.replace(BOT_MARK, TYPED_MARK)

    def _between(self, speaker: str) -> tuple[str, str]:
        # What follows the mark is not trained, so the model only ever learns the end token there.
        return BOT_MARK, f"\n{speaker}"

    def _last_turn_end(self, ending: Ending) -> str:
        return "" if ending is Ending.NOTHING else BOT_MARK

    def _words(self, message: Message) -> str:
        message = message._replace(
            content=self.as_reply_text(message.content),
            reasoning_content=self.as_reply_text(message.reasoning_content),
        )
        return message_text(message).replace(BOT_MARK, ESCAPED_MARK)  # any left are in JSON
