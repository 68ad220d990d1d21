"""Recovers the prompt and the reply from an OpenRLHF query, which is their tokens, decoded."""

import unicodedata
from collections.abc import Sequence

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import ChatFormat, as_prompt, as_text
from rwkv_rlhf.text.transcripts import as_conversation, bot_turns

_MIN_OVERLAP = 32  # characters of a truncated prompt, so that a match is no accident


def split_query(query: str, prompt: str, chat_format: ChatFormat) -> Record:
    """Splits a query (prompt + reply + stop string or end token) into a record."""
    as_text(query)  # raises for a lone surrogate
    tokenizer, reply = chat_format.tokenizer, _after_the_prompt(query, prompt)
    marks = (tokenizer.eos_token, tokenizer.decode([tokenizer.eos_token_id]))
    for mark in marks:
        prompt, reply = prompt.removeprefix(mark), reply if prompt else reply.removeprefix(mark)
    for mark in (*marks, *chat_format.stop_strings):
        reply = reply.removesuffix(mark)
    if not prompt and not isinstance(turns := as_conversation(reply), str):
        return Record(turns[:-1], (turns[-1:],))
    if not prompt and (turns := bot_turns(reply)) and turns[-1].role == "assistant":
        return Record(turns[:-1], (turns[-1].content,))
    asked = as_prompt(prompt)
    return Record(asked, (reply.strip() if chat_format.shows_roles(asked) else reply,))


def _after_the_prompt(query: str, prompt: str) -> str:
    """Returns the rest of a query after its prompt. Raises UserError if it has another prompt.

    OpenRLHF cuts off the start of a long prompt, even within a character, and a tokenizer may
    change its spaces and its Unicode form. So the query need only begin with the prompt's end.
    """
    if query.startswith(prompt):
        return query[len(prompt) :]
    wanted, found = _letters(prompt), _letters(query)
    overlap = _overlap([letter for letter, _ in wanted], [letter for letter, _ in found])
    if overlap < min(len(wanted), _MIN_OVERLAP):
        raise UserError(f"A query must start with its prompt, and this does not: {query!r:.80}")
    rest = query[found[overlap - 1][1] + 1 :] if overlap else query
    return rest.removeprefix(prompt[len(prompt.rstrip()) :])


def _letters(text: str) -> list[tuple[str, int]]:
    """Returns what survives tokenising and decoding, each character with its index in the text."""
    return [
        (part, index)
        for index, character in enumerate(text)
        for part in unicodedata.normalize("NFKD", character)
        if not part.isspace() and part != "\ufffd"
    ]


def _overlap(first: Sequence[str], second: Sequence[str]) -> int:
    """Returns the length of the longest end of `first` with which `second` starts.

    It computes the prefix function of Knuth, Morris and Pratt, and so takes linear time.
    """
    joined, lengths = [*second, "", *first], [0]
    for item in joined[1:]:
        length = lengths[-1]
        while length and joined[length] != item:
            length = lengths[length - 1]
        lengths.append(length + (joined[length] == item))
    return lengths[-1]
