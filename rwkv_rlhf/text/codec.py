"""The templates: how a prompt and a response become the tokens that a model sees.

    chat     <end>System: …\\n\\nUser: …\\n\\nAssistant:    then     ` …<end>`
    plain    <end>prompt                                then     `response<end>`

The end token opens a text as it does in pre-training, where it parts the documents. Messages are
always shown as a chat; the template decides how text with no roles is shown.
"""

import re
from dataclasses import dataclass

from rwkv_rlhf.options import Template
from rwkv_rlhf.text.messages import Message, Text
from rwkv_rlhf.text.tokenizers import Tokenizer

_REPLY = "Assistant:"


@dataclass(frozen=True)
class Codec:
    tokenizer: Tokenizer
    template: Template | None = None  # None until a training run has settled it

    def is_chat(self, *texts: Text) -> bool:
        return self.template == "chat" or not all(isinstance(text, str) for text in texts)

    def prompt(self, prompt: Text, chat: bool) -> list[int]:
        if chat or not isinstance(prompt, str):
            turns = _turns(prompt, "user") if prompt else ()
            if turns and turns[-1] == Message("assistant", ""):  # a transcript's open last turn
                turns = turns[:-1]
            prompt = "\n\n".join([*map(_show, turns), _REPLY])
        return [self.tokenizer.end, *self.tokenizer.encode(prompt)]

    def response(self, response: Text, chat: bool) -> list[int]:
        if chat or not isinstance(response, str):
            response = "\n\n".join(map(_show, _turns(response, "assistant"))).removeprefix(_REPLY)
        return [*self.tokenizer.encode(response), self.tokenizer.end]


def _turns(text: Text, role: str) -> tuple[Message, ...]:
    return (Message(role, text),) if isinstance(text, str) else text


def _show(message: Message) -> str:
    words = message.content.replace("\r\n", "\n").strip()
    if message.role != "assistant":  # a blank line would end the turn
        words = re.sub(r"\n{2,}", "\n", words)
    return f"{message.role.capitalize()}: {words}".rstrip()
