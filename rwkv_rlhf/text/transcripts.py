"""Decides when a string is a conversation with `User:` and `Assistant:` turns, and when it is text.

A prompt that has no role may be a transcript. A response is one only if there is no prompt, or if
it begins with the prompt. A message that has a role, and a sampled reply, are always text.
"""

import re
from collections.abc import Sequence

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text.message_formats import as_text
from rwkv_rlhf.text.messages import Message, Text, Turns, as_messages, split_prefill
from rwkv_rlhf.text.reasoning import OPEN

_ROLES = {"System": "system", "Human": "user", "User": "user", "Assistant": "assistant"}
_MARKER = f"({'|'.join(_ROLES)}):"
_TURN = re.compile(rf"(?:\A\s*|\n\n){_MARKER}")
_LOOSE_TURN = re.compile(rf"(?:\A *|\n){_MARKER}")
# The marker is optional so that a long run of white space is scanned once.
_LINE_BREAKS = re.compile(rf"\n\s*(?P<marker>{_MARKER})?")
BOT_MARK = "✿"
_BOT_ROLES = {"System": "system", "User": "user", "Bot": "assistant"}


def as_conversation(value: object) -> Text:
    """Reads messages, or a `User:` and `Assistant:` transcript. Any other string stays text."""
    text = as_text(value)
    if not isinstance(text, str):
        return text
    before, *parts = _TURN.split(text.replace("\r\n", "\n"))
    return text if before or "Assistant" not in parts[2::2] else _turns(parts)


def as_prompt(value: object) -> Text:
    """Reads a prompt. A last message from the assistant is a prefill, which the reply continues."""
    if isinstance(turns := as_conversation(value), str) or not turns:
        return turns
    last = turns[-1]
    if last.role != "assistant" or last.tool_calls or not last.assistant_text():
        return turns
    if isinstance(value, str):  # the space at its end says where the reply starts
        last = last._replace(content=last.content + value[len(value.rstrip()) :])
    return (*turns[:-1], last._replace(prefix=True))


def prompt_turns(prompt: str) -> Turns:
    """Splits a prompt that is written with `User:` or `User✿` into turns. Any other is one turn."""
    if turns := bot_turns(prompt):
        return turns
    preamble, *parts = _LOOSE_TURN.split(prompt.replace("\r\n", "\n"))
    turns = _turns(parts)
    if not any(turn.role == "user" for turn in turns):
        return as_messages(prompt, "user")
    is_open = turns[-1].role == "assistant" and turns[-1].content[: len(OPEN)] in ("", OPEN)
    if preamble.strip() and not is_open:  # the prompt quotes a dialogue
        return as_messages(prompt, "user")
    if turns[-1].role == "assistant":
        turns = (*turns[:-1], Message("assistant", parts[-1].lstrip(), prefix=True))
    return (Message("system", preamble.strip()), *turns) if preamble.strip() else turns


def bot_turns(text: str) -> Turns:
    """Returns the turns of a text that is wholly in the `bot` template, and otherwise none.

    A last reply that no mark closes is a prefill.
    """
    parts = text.split(BOT_MARK)
    is_closed = len(parts) % 2 == 1
    if is_closed and parts.pop().strip():
        return ()
    speakers = [speaker.strip() for speaker in parts[::2]]
    if "User" not in speakers or not _BOT_ROLES.keys() >= set(speakers):
        return ()
    turns = tuple(map(Message, map(_BOT_ROLES.__getitem__, speakers), parts[1::2]))
    if is_closed or turns[-1].role != "assistant":
        return turns
    return (*turns[:-1], turns[-1]._replace(prefix=True))


def continues_prompt(conversation: Turns, prompt: Text) -> bool:
    """Tells whether the prompt is empty or opens the conversation. System messages do not count."""

    def said(turns: Turns) -> list[tuple[str, list[str]]]:
        return [(turn.role, turn.content.split()) for turn in turns if turn.role != "system"]

    turns = prompt_turns(prompt) if isinstance(prompt, str) else prompt
    opening = said(split_prefill(turns)[0]) if prompt else []
    return said(conversation)[: len(opening)] == opening


def split_conversations(prompt: Text, responses: Sequence[Text]) -> tuple[Text, tuple[Text, ...]]:
    """Returns the prompt and the replies, given responses that may be whole conversations.

    For whole conversations, the prompt is the longest opening that they share before an assistant
    turn. Raises UserError if they share none.
    """
    if all(isinstance(response, str) for response in responses):
        return prompt, tuple(responses)
    sides = [as_messages(response, "assistant") for response in responses]
    if all(side and side[0].role == "assistant" for side in sides):
        return prompt, tuple(sides)
    if not isinstance(prompt, str) and prompt and prompt[-1].prefix and sides[0][:1] != prompt[:1]:
        sides = [(*prompt[:-1], prompt[-1]._replace(prefix=False), *side) for side in sides]
    for shared in reversed(range(1, min(map(len, sides)))):
        opening = sides[0][:shared]
        if all(side[:shared] == opening and side[shared].role == "assistant" for side in sides):
            return opening, tuple(side[shared:] for side in sides)
    raise UserError("the responses are conversations that do not share a prompt before a reply")


def without_forged_turns(text: str) -> str:
    """Turns a blank line before a role marker into one newline, so that it starts no turn."""

    def joined(found: re.Match[str]) -> str:
        return found[0][found[0].rindex("\n") :] if found["marker"] else found[0]

    return _LINE_BREAKS.sub(joined, text) if "\n" in text else text


def without_forged_turns_after(prompt: str, reply: str) -> str:
    """Returns the reply, changed so that it starts no turn even when it is joined to the prompt."""
    reply, gap = without_forged_turns(reply), prompt[len(prompt.rstrip()) :]
    if without_forged_turns(gap + reply) == gap + reply:
        return reply
    # A blank line that the prompt ends with cannot be removed, so the marker is indented.
    return (" " if gap.count("\n") > 1 else "") + reply.lstrip()


def _turns(parts: Sequence[str]) -> Turns:
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return tuple(Message(_ROLES[marker], words.strip()) for marker, words in pairs)
