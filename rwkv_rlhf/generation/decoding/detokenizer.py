"""Finds where a reply stops, and decodes its tokens to text."""

from collections.abc import Sequence

from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.text import ChatFormat, Text
from rwkv_rlhf.text.reasoning import without_partial_marker


class Detokenizer:
    """Finds stops in sampled tokens, and decodes replies to text.

    It uses the stop strings and stop tokens of both the chat format and the sampling options.
    """

    def __init__(self, chat_format: ChatFormat, options: SamplingOptions) -> None:
        self.chat_format = chat_format
        self.stop_strings = [*chat_format.stop_strings, *options.stop]
        self.stop_tokens = {*chat_format.stop_tokens, *options.stop_tokens}
        # A stop string spans at most one token per byte. Double that for ids that decode to "".
        self._tail = 2 * max((len(stop.encode()) for stop in self.stop_strings), default=0)

    def find_stop(self, tokens: Sequence[int], checked: int) -> int | None:
        """Returns the reply's length in tokens up to and including its first stop, or None.

        The first `checked` tokens are already known to contain no stop.
        """
        ends = range(checked + 1, len(tokens) + 1)
        may_have_string = self._has_stop_string(tokens[max(checked + 1 - self._tail, 0) :])
        for end in ends:
            if tokens[end - 1] in self.stop_tokens:
                return end
            if may_have_string and self._has_stop_string(tokens[max(end - self._tail, 0) : end]):
                return end
        return None

    def reply_text(self, prompt: Text, tokens: Sequence[int]) -> str:
        """Returns a finished reply's text, as a reward function or a user sees it.

        The stop is removed. A chat reply includes any prefilled opening, and is stripped of
        surrounding whitespace.
        """
        return self._as_shown(prompt, self._before_the_stop(tokens))

    def settled_text(self, prompt: Text, tokens: Sequence[int]) -> str:
        """Returns the part of an unfinished reply's text that later tokens cannot change.

        It holds back an incomplete UTF-8 character, and any ending that could grow into a stop
        string.
        """
        text = self._before_the_stop(tokens).rstrip("\ufffd")
        text = without_partial_marker(text, *self.stop_strings)
        if not self.chat_format.shows_roles(prompt) and not text.strip(" "):
            return ""  # these may be the prompt's own trailing spaces
        return self._as_shown(prompt, text)

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        """Returns whether the decoded tokens contain a stop string.

        The match is on text, because a stop string's tokens depend on what precedes it.
        """
        text = self.chat_format.tokenizer.decode(tokens) if self.stop_strings else ""
        return any(stop in text for stop in self.stop_strings)

    def _before_the_stop(self, tokens: Sequence[int]) -> str:
        ended = bool(tokens) and tokens[-1] in self.stop_tokens
        text = self.chat_format.tokenizer.decode(tokens[:-1] if ended else tokens)
        starts = (text.index(stop) for stop in self.stop_strings if stop in text)
        return text[: min(starts, default=None)]

    def _as_shown(self, prompt: Text, text: str) -> str:
        if self.chat_format.shows_roles(prompt):
            return (self.chat_format.reply_opening(prompt) + text).strip()
        return text.removeprefix(self.chat_format.trailing_spaces(prompt))
