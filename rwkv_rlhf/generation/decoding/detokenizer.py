"""Where a reply stops, and what it says."""

from collections.abc import Sequence

from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.text import ChatFormat, Text


class Detokenizer:
    """With the stops of a chat format and of the options."""

    def __init__(self, chat_format: ChatFormat, options: SamplingOptions) -> None:
        self.chat_format = chat_format
        self.stop_strings = [*chat_format.stop_strings, *options.stop]
        self.stop_tokens = {*chat_format.stop_tokens, *options.stop_tokens}
        # A stop is at most a token a byte. The rest allows for ids that decode to nothing.
        self._tail = 2 * max((len(stop.encode()) for stop in self.stop_strings), default=0)

    def find_stop(self, tokens: Sequence[int], checked: int) -> int | None:
        """The length at which a reply stops, if it does. Its first `checked` tokens do not."""
        ends = range(checked + 1, len(tokens) + 1)
        may_have_string = self._has_stop_string(tokens[max(checked + 1 - self._tail, 0) :])
        for end in ends:
            if tokens[end - 1] in self.stop_tokens:
                return end
            if may_have_string and self._has_stop_string(tokens[max(end - self._tail, 0) : end]):
                return end
        return None

    def reply_text(self, prompt: Text, tokens: Sequence[int]) -> str:
        """As a reward or a user is shown it: with any prefill, and no spaces around a turn."""
        return self._as_shown(prompt, self._before_the_stop(tokens))

    def settled_text(self, prompt: Text, tokens: Sequence[int]) -> str:
        """Of an unfinished reply: without an end that may yet become a character, or a stop."""
        text = self._before_the_stop(tokens).rstrip("\ufffd")
        starts = [stop[:length] for stop in self.stop_strings for length in range(len(stop))]
        open_end = max((len(start) for start in starts if text.endswith(start)), default=0)
        text = text[: len(text) - open_end]
        if not self.chat_format.shows_roles(prompt) and not text.strip(" "):
            return ""  # these may be the prompt's own trailing spaces
        return self._as_shown(prompt, text)

    def _has_stop_string(self, tokens: Sequence[int]) -> bool:
        """Matched as text, since the tokens of a stop depend on what comes before it."""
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
