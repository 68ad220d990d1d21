"""The body of a chat completion request, and the sampling options that it asks for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.serve.request_body import RequestBody
from rwkv_rlhf.serve.responses import BadField
from rwkv_rlhf.text.tool_json import read_tools

_MIN_TEMPERATURE = 1e-5  # below it, the logits could overflow
_DEFAULTS = InferenceSamplingOptions()
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class TemplateArguments(RequestBody):
    """The arguments of the chat template, as vLLM and llama.cpp take them."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class StreamOptions(RequestBody):
    """What a streamed response holds beside the replies."""

    ignored: ClassVar = ("include_obfuscation",)
    neutral: ClassVar = {"continuous_usage_stats": False}

    include_usage: bool = False


class ChatRequest(RequestBody):
    """The body of an OpenAI-style chat completion request."""

    ignored: ClassVar = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
        *("request_id", "priority"),
    )
    neutral: ClassVar = {
        "logprobs": False,
        "top_logprobs": 0,
        "logit_bias": {},
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "verbosity": "medium",
        "repetition_penalty": 1,
        "min_p": 0,
        "min_tokens": 0,
        "ignore_eos": False,
    }

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: int | None = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    temperature: Annotated[float, Field(ge=0, le=100)] = _DEFAULTS.temperature
    top_p: Annotated[float, Field(ge=0, le=1)] = _DEFAULTS.top_p
    top_k: Annotated[int, Field(ge=-1)] = 0  # other servers take 0 or -1 for no limit
    presence_penalty: Annotated[float, Field(ge=-2, le=100)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=100)] = 0
    penalty_decay: Annotated[float, Field(gt=0, le=1)] = _DEFAULTS.penalty_decay
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field([])
    stop_token_ids: list[int] = Field([])
    thinking: bool | None = None
    chat_template_kwargs: TemplateArguments = TemplateArguments()
    reasoning_effort: Literal["none"] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling_options(self, vocab_size: int) -> InferenceSamplingOptions:
        """Returns the sampling options. Raises BadField if the model cannot obey one of them."""
        if not all(0 <= token < vocab_size for token in self.stop_token_ids):
            raise BadField(f"stop_token_ids must be ids below {vocab_size:,}.", "stop_token_ids")
        is_greedy = self.temperature < _MIN_TEMPERATURE or self.top_p == 0
        limits = filter(None, (self.max_tokens, self.max_completion_tokens))
        return InferenceSamplingOptions(
            max_new_tokens=min(limits, default=None),
            temperature=0 if is_greedy else self.temperature,
            top_p=self.top_p or 1,
            top_k=self.top_k if self.top_k > 0 else None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            penalty_decay=self.penalty_decay,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_tokens=self.stop_token_ids,
            thinking=self._wants_thinking(),
        )

    def tool_definitions(self) -> str:
        """Returns the tools that the model may call, as JSON, or "" if there are none."""
        tools = [] if self.tool_choice == "none" else self.tools
        definitions = read_tools(tools)
        if any(isinstance(own := x.get("function"), dict) and own.get("strict") for x in tools):
            raise BadField(
                "This server cannot force a call's arguments to fit a schema. Leave out `strict`.",
                "tools",
            )
        return definitions

    def _wants_thinking(self) -> bool | None:
        template, by_effort = self.chat_template_kwargs, False if self.reasoning_effort else None
        given = {self.thinking, template.thinking, template.enable_thinking, by_effort} - {None}
        if len(given) > 1:
            raise BadField("The request turns thinking both on and off.", "thinking")
        return given.pop() if given else None
