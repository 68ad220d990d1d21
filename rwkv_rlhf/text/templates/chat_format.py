"""Turns a prompt and a response into the tokens that a model sees, in training and in inference.

Messages are always shown as a chat. For text with no roles the template decides: `chat` and `bot`
make it a turn, and `plain` shows `<end>prompt` and then `response<end>`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rwkv_rlhf.options.run import Template
from rwkv_rlhf.text.image_marks import with_stand_ins
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.text.messages import Text, Turns, as_messages, split_prefill
from rwkv_rlhf.text.reasoning import CLOSE
from rwkv_rlhf.text.steps import trim_step
from rwkv_rlhf.text.templates.bot_renderer import BotRenderer
from rwkv_rlhf.text.templates.jinja_renderer import JinjaRenderer
from rwkv_rlhf.text.templates.renderer import Ending, Piece, Pieces, Renderer
from rwkv_rlhf.text.templates.rwkv_renderer import RWKVRenderer
from rwkv_rlhf.text.tokenizers import Tokenizer
from rwkv_rlhf.text.transcripts import BOT_MARK, without_forged_turns_after

LATEST_TEMPLATE_VERSION = 2


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer, a template and their settings, which together decide how text becomes tokens."""

    tokenizer: Tokenizer
    template: Template | None = None  # None until a training run has resolved it
    # In version 1, a reply ends with no blank line, and a prompt is taken as it is written.
    version: int = 1
    jinja: str | None = None  # the user's own chat template
    drop_earlier_reasoning: bool = False
    thinking: bool | None = None  # for generation; None leaves it to the model
    tools: str = ""  # definitions that every prompt is given, as JSON. They are not stored
    generation_config: Mapping[str, Any] | None = None  # generation_config.json, kept unchanged
    step_separator: str = ""  # only a process reward model has one
    image_tokens: int = 0  # tokens per image, which the vision encoder decides; not stored

    def resolve(self, wanted: Template | None, has_roles: bool) -> "ChatFormat":
        """Returns the format with its template decided for a whole run.

        The user's choice `wanted` comes first. Otherwise it is a chat if the data has roles, then
        the model's own template, and then `plain`.
        """
        own = self.as_chat() if has_roles else self
        return replace(self, template=wanted or own.template or "plain")

    def as_chat(self) -> "ChatFormat":
        """Returns the format with the `chat` template, unless it has `bot`, which is a chat too."""
        return self if self.is_chat else replace(self, template="chat")

    def with_settings(self, **settings: Any) -> "ChatFormat":
        """Returns a copy with the given fields replaced. Arguments that are None are ignored."""
        return replace(
            self, **{name: value for name, value in settings.items() if value is not None}
        )

    def as_stored(self) -> dict[str, Any]:
        """Returns the settings as model folders and adapters store them. Never rename a key."""
        settings = {
            "version": self.version,
            "chat_template": self.jinja,
            "drop_earlier_reasoning": self.drop_earlier_reasoning,
            "thinking": self.thinking,
        }
        settings |= {"step_separator": self.step_separator} if self.step_separator else {}
        return {"template": self.template, "chat_format": settings}

    def with_stored(self, stored: Mapping[str, Any]) -> "ChatFormat":
        """Returns a copy of this chat format with the settings from a model folder or an adapter.

        A folder that names only a template is read with `data.template_version` 1.
        """
        settings = stored.get("chat_format") or {}
        return replace(
            self,
            template=stored.get("template") or self.template,
            version=settings.get("version", 1),
            jinja=settings.get("chat_template"),
            drop_earlier_reasoning=settings.get("drop_earlier_reasoning", False),
            thinking=settings.get("thinking"),
            step_separator=settings.get("step_separator", ""),
        )

    @cached_property
    def renderer(self) -> Renderer:
        """The Jinja renderer if the user or the tokenizer has a template, and otherwise RWKV's."""
        if self.jinja or self.tokenizer.chat_template:
            return JinjaRenderer(self.tokenizer, self.drop_earlier_reasoning, self.jinja)
        kind = BotRenderer if self.template == "bot" else RWKVRenderer
        return kind(self.tokenizer, self.drop_earlier_reasoning)

    @property
    def is_chat(self) -> bool:
        """Whether the template is `chat` or `bot`, which show text with no roles as turns."""
        return self.template in ("chat", "bot")

    @property
    def stop_strings(self) -> list[str]:
        """The texts that end a reply."""
        return self.renderer.stop_strings if self.is_chat else []

    @property
    def stop_tokens(self) -> set[int]:
        """The token ids that end a reply.

        They are the end token, `bot`'s mark if it is one token, and, with a Jinja template, those
        in `generation_config.json`.
        """
        listed = None
        if isinstance(self.renderer, JinjaRenderer):
            listed = (self.generation_config or {}).get("eos_token_id")
        elif self.template == "bot" and len(mark := self.tokenizer.encode(BOT_MARK)) == 1:
            listed = mark
        ids = listed if isinstance(listed, list) else [listed]
        known = (token for token in ids if type(token) is int and 0 <= token < self.tokenizer.size)
        return {self.tokenizer.eos_token_id, *known}

    def shows_roles(self, *texts: Text) -> bool:
        """Tells whether the texts are rendered as turns: in a chat, or if any is messages."""
        return self.is_chat or not all(isinstance(text, str) for text in texts)

    def encode_prompt(self, prompt: Text, with_roles: bool) -> list[int]:
        """Returns all token ids that the model sees before it writes its reply."""
        if with_roles or not isinstance(prompt, str):
            return self.renderer.encode_prompt(*self._history_and_prefill(prompt), self.thinking)
        tokens = self.tokenizer.encode(prompt.removesuffix(self.trailing_spaces(prompt)))
        start = [self.tokenizer.eos_token_id]
        if isinstance(self.renderer, JinjaRenderer):
            start = self.tokenizer.start_tokens
        has_start = self.version > 1 and tokens[: len(start)] == start
        return (tokens if has_start else start + tokens) or [self.tokenizer.eos_token_id]

    def encode_response(
        self,
        prompt: Text,
        prompt_tokens: list[int],
        response: Text,
        with_roles: bool,
        for_reward: bool,
        is_cut_off: bool = False,
    ) -> list[Pieces]:
        """Returns the sequences to train on. A reward model reads the conversation once, and whole.

        A language model gets no end token after a response that `is_cut_off`.
        """
        ending = Ending.STOP
        if not for_reward and is_cut_off:
            ending = Ending.NOTHING
        elif not for_reward and self.version > 1:
            ending = Ending.BLANK_LINE_AND_STOP
        if isinstance(prompt, str) and isinstance(response, str) and not with_roles:
            spaces = "" if response.startswith(" ") else self.trailing_spaces(prompt)
            text = without_forged_turns_after(prompt, response) if for_reward else response
            end = [] if ending is Ending.NOTHING else [self.tokenizer.eos_token_id]
            tokens = self.tokenizer.encode(spaces + text) + end
            return [[Piece(prompt_tokens, False), Piece(tokens, True)]]
        if isinstance(prompt, str) and isinstance(response, str):
            response = self.renderer.without_template(response)
        turns = with_stand_ins(as_messages(response, "assistant"), self.image_tokens)
        if for_reward and not all(turn.loss for turn in turns):
            turns = tuple(turn._replace(loss=True) for turn in turns)
        history, prefill = self._history_and_prefill(prompt)
        if asked := next((at for at, turn in enumerate(turns) if turn.role == "assistant"), 0):
            # An environment may give each episode a question of its own.
            history, turns = history + turns[:asked], turns[asked:]
            prompt_tokens = self.renderer.encode_prompt(history, prefill)
        sequences = self.renderer.encode_response(history, prefill, prompt_tokens, turns, ending)
        return sequences[-1:] if for_reward else sequences

    def encode_step(self, step: str, is_first: bool, with_roles: bool) -> list[int]:
        """Tokenises one step of a response, with the step separator after it.

        Each step is tokenised separately, so that appending a step leaves earlier tokens unchanged.
        """
        text = self.renderer.as_reply_text(trim_step(step))
        separator = self.tokenizer.encode(self.step_separator)
        if not is_first:
            joined = self.step_separator + text
            starts_a_turn = self.renderer.as_reply_text(joined) != joined
            indent = " " if starts_a_turn else ""
            return self.tokenizer.encode(indent + text) + separator
        space = self.renderer.gap if with_roles else ""
        tokens = self.tokenizer.encode(space + text.lstrip()) + separator
        return tokens if with_roles else separator + tokens

    def reply_opening(self, prompt: Text) -> str:
        """Returns the start of the reply that the rendered prompt holds: a prefill, or `<think`.

        An empty reasoning block that only turns thinking off does not count.
        """
        if not self.shows_roles(prompt):
            return ""
        history, prefill = self._history_and_prefill(prompt)
        opening = self.renderer.reply_opening(history, prefill, self.thinking)
        return "" if not prefill and CLOSE in opening else opening

    def trailing_spaces(self, prompt: Text) -> str:
        """Returns the spaces at the end of a plain prompt, which are moved to the reply.

        They are moved because a word's token includes the space before it. Version 1 moves none.
        """
        if self.version == 1 or not isinstance(prompt, str):
            return ""
        return prompt[len(prompt.rstrip(" ")) :]

    def with_own_tools(self, prompt: Text) -> Text:
        """Returns the prompt with this format's `tools` added to its own tool definitions."""
        if not self.tools:
            return prompt
        given = "" if isinstance(prompt, str) or not prompt else prompt[0].tools
        definitions = [*json.loads(given or "[]"), *json.loads(self.tools)]
        return with_tools(prompt, [*{x["function"]["name"]: x for x in definitions}.values()])

    def _history_and_prefill(self, prompt: Text) -> tuple[Turns, str]:
        keeps_empty = isinstance(self.renderer, JinjaRenderer)  # a template may need a question
        if isinstance(prompt, str) and prompt and self.version > 1:
            history, prefill = self.renderer.split_string_prompt(prompt)
        else:
            turns = as_messages(prompt, "user") if prompt or keeps_empty else ()
            history, prefill = split_prefill(with_stand_ins(turns, self.image_tokens))
        return as_messages(self.with_own_tools(history), "user"), prefill
