"""Reads a row's prompt from whichever columns hold its parts, and the responses to that prompt."""

from typing import Any

from rwkv_rlhf.data.files.cells import messages_in, parse_cell
from rwkv_rlhf.data.schemas.columns import format_columns
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import Text, as_prompt, as_text
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.text.messages import as_messages, content
from rwkv_rlhf.text.reasoning import CLOSE, OPEN
from rwkv_rlhf.text.transcripts import as_conversation, continues_prompt


def read_prompt(row: Fields) -> Text:
    """Returns the prompt with the system message and the history, whichever columns hold them."""
    given = [role for role in ("prompt", "instruction", "input") if row.get(role) not in (None, "")]
    parts = list(dict.fromkeys(map(row.text, given)))
    if not parts and row.get("messages") is not None:
        prompt = before_the_reply(row.text("messages", read=as_conversation))
    elif len(parts) == 1:
        prompt = row.text(given[0], read=as_prompt)
    elif all(isinstance(part, str) for part in parts):  # such as a task, and a dialogue to do it on
        prompt = "\n".join(map(str, parts))
    else:
        raise UserError(
            f"it has two prompts, in {format_columns(row.names[role] for role in given)}"
        )
    if "instruction" in given:
        prompt = as_messages(prompt, "user")
    if row.get("history") not in (None, "[]"):
        pairs = row.items("history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError("history must be a list of [question, answer] pairs")
        said = [
            {"role": r, "content": text}
            for pair in pairs
            for r, text in zip(("user", "assistant"), pair, strict=True)
        ]
        prompt = as_messages(row.text("history", said), "user") + as_messages(prompt, "user")
    return with_system(row, prompt)


def read_response(row: Fields, role: str, value: Any = None) -> Text:
    """Reads a response from the role's cell, or from `value` if that is an item of the cell.

    A sampled reply is always text. Any other string is read by the rule of `as_response`.
    """
    value = row.value(role) if value is None else value
    if isinstance(value, str) and row.layout and row.layout.is_sampled:
        return as_text(value)
    text = row.text(role, value, as_conversation)
    if not isinstance(value, str) or isinstance(text, str):
        return text
    text = as_response(value, read_prompt(row))
    if isinstance(text, str) and value.startswith(("[", "{")):
        row.notes["with JSON messages read as text, as they do not begin with the prompt"] = 1
    return text


def as_response(value: object, prompt: Text) -> Text:
    """Reads a response that was not sampled. Data files, `RewardModel` and the server share this.

    A string that holds a transcript or JSON messages is a whole conversation only if the prompt is
    empty or the string begins with it. JSON messages are also read if they are the turns that come
    after the prompt. Any other string is text.
    """
    held = messages_in(value)
    text = as_conversation(held)
    if not isinstance(value, str) or isinstance(text, str) or continues_prompt(text, prompt):
        return text
    comes_next = text[0].role == "assistant" or (not isinstance(prompt, str) and prompt[-1].prefix)
    return text if comes_next and not isinstance(held, str) else value


def with_system(row: Fields, prompt: Text) -> Text:
    """Returns the prompt with the row's system message and tool definitions added."""
    if row.get("system"):
        turns = as_messages(prompt, "user") if prompt else ()
        if turns and turns[0].role == "system" and not turns[0].content:  # it only holds tools
            prompt = (turns[0]._replace(content=content(row.text("system"))), *turns[1:])
        elif not turns or turns[0].role != "system":
            prompt = as_messages(row.text("system"), "system") + turns
    if not (tools := row.get("tools")):
        return prompt
    has_definitions = "{" in str(tools) and str(tools).lstrip().startswith(("[", "{"))
    if not has_definitions and not row.is_named("tools"):  # it holds names or code
        row.ignore("tools")
        return prompt
    return with_tools(prompt, parse_cell(tools) if isinstance(tools, str) else tools)


def before_the_reply(turns: Text) -> Text:
    """Returns the prompt of a conversation, by removing the assistant turns at its end.

    A last turn that is marked as a prefix, or whose reasoning is not closed, stays as a prefill.
    """
    while not isinstance(turns, str) and turns and turns[-1].role == "assistant":
        words = turns[-1].content.strip()
        if turns[-1].prefix or (words.startswith(OPEN) and CLOSE not in words):
            return as_prompt(turns)
        turns = turns[:-1]
    return turns
