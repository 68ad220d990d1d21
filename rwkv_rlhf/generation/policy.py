"""`Policy`: load a language model, and generate from it."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Reply, Request
from rwkv_rlhf.generation.likelihood import compute_likelihoods
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.generation.text_generation import build_request, generate_replies, stream_text
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.generation import MAX_PROMPT_TOKENS, EngineOptions, InferenceSamplingOptions
from rwkv_rlhf.options.run import ChatFormatOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.options.validation import from_keywords
from rwkv_rlhf.support.arguments import checked
from rwkv_rlhf.support.imports import PythonObject
from rwkv_rlhf.text import ChatFormat, as_prompt, as_text
from rwkv_rlhf.text.image_marks import images_by_digest, locate_images
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.text.templates.settings import for_generation
from rwkv_rlhf.tools import Toolset, load_toolset

Prompt = str | Sequence[Mapping[str, Any]]


class Policy:
    """A language model that generates replies. Make one with `from_pretrained`."""

    def __init__(self, engine: Engine, max_prompt_tokens: int = MAX_PROMPT_TOKENS) -> None:
        self._engine, self._max_prompt_tokens = engine, max_prompt_tokens

    @classmethod
    @checked
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        tokenizer: str | None = None,
        template: str | None = None,
        state: str | Path | None = None,
        trust_remote_code: bool = False,
        slots: int | None = None,
        cuda_graphs: bool = True,
        max_prompt_tokens: int = MAX_PROMPT_TOKENS,
    ) -> "Policy":
        """Loads an RWKV or Hugging Face model from a file, a folder, a hub id, or a hub file.

        `device="auto"` uses a GPU if there is one. `dtype="auto"` is the precision that the model
        was trained or released in on a GPU, and float32 on a CPU. `state` is a file that holds only
        a tuned initial state. `slots` is the number of replies that are decoded at a time. A prompt
        of more than `max_prompt_tokens` tokens is refused. `template` is chat, bot or plain, and
        defaults to the model's own.
        """
        options = from_keywords(EngineOptions, {"slots": slots, "cuda_graphs": cuda_graphs})
        model = load_policy(
            str(source),
            best_device(str(device)),
            dtype,
            tokenizer=tokenizer,
            state=str(state) if state else None,
            trust_remote_code=trust_remote_code,
            chat_options=from_keywords(ChatFormatOptions, {"template": template}),
        )
        return cls(Engine(model, options), max_prompt_tokens)

    @checked
    def generate(
        self,
        prompts: Sequence[Any],
        samples: int = 1,
        *,
        seed: int | None = None,
        tools: Sequence[Any] | None = None,
        **sampling: Any,
    ) -> list[list[Reply]]:
        """Returns a list of `samples` replies for each prompt.

        A prompt is a string or a list of messages. `sampling` takes `max_new_tokens` (256, or 4,096
        with thinking), `temperature` (0.7; 0 is greedy), `top_p`, `top_k`, `presence_penalty`,
        `frequency_penalty`, `penalty_decay`, `stop`, `stop_tokens` and `thinking`. With a `seed`, a
        reply's randomness depends only on the seed, the prompt's index and the sample's index.

        `tools` holds tool definitions or Python functions. The model's calls to the functions are
        run, and each reply then lists its turns in `messages`.
        """
        if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in prompts):
            raise UserError("generate takes a list of prompts. For one, write [prompt].")
        if not prompts:
            raise UserError("The list of prompts is empty.")
        if samples < 1:
            raise UserError(f"samples must be at least 1, and is {samples}.")
        options = from_keywords(InferenceSamplingOptions, sampling)
        requests, chat_format, toolset = self._prepare(prompts, samples, seed, tools, options)
        generate_replies(self._engine, requests, options, chat_format, toolset)
        return [request.replies for request in requests]

    @checked
    def stream(
        self,
        prompt: Prompt,
        *,
        seed: int | None = None,
        tools: Sequence[Any] | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """Yields one reply in pieces as it is generated. Joined, they equal `generate`'s text."""
        options = from_keywords(InferenceSamplingOptions, sampling)
        (request,), chat_format, toolset = self._prepare([prompt], 1, seed, tools, options)
        return stream_text(self._engine, request, options, chat_format, toolset)

    @checked
    def log_likelihood(self, prompt: Prompt, continuations: Sequence[str]) -> Tensor:
        """Returns each continuation's log-probability, summed over its tokens: [continuations].

        Each is read as the start of the model's reply, in its chat format, so no end token counts.
        The prompt is computed once for all of them.
        """
        if isinstance(continuations, str) or not all(isinstance(x, str) for x in continuations):
            raise UserError("log_likelihood takes a list of strings. For one, write [text].")
        asked, model = locate_images(as_prompt(prompt)), self._engine.model
        texts = tuple(map(as_text, continuations))
        record = Record(asked, texts, cut_off=(True,) * len(texts))
        example = encode(record, for_generation(model.chat_format, [asked], None), False)
        self._check_length(len(example.prompt), "The prompt")
        groups = [example.sequences()] if texts else []
        return torch.tensor(
            [x.log_prob for x in compute_likelihoods(model, groups, example.images)]
        )

    def __repr__(self) -> str:
        model = self._engine.model
        return f"Policy({model.architecture}, on {model.device} in {model.head.weight.dtype})"

    def _prepare(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        seed: int | None,
        tools: Sequence[Any] | None,
        options: InferenceSamplingOptions,
    ) -> tuple[list[Request], ChatFormat, Toolset | None]:
        if (seed := secrets.randbits(32) if seed is None else seed) < 0:
            raise UserError(f"seed must be at least 0, and is {seed}.")
        functions: list[str] = [PythonObject(tool) for tool in tools or () if callable(tool)]
        definitions = [tool for tool in tools or () if not callable(tool)]
        toolset, texts = load_toolset(ToolOptions(functions=functions)), []
        for index, prompt in enumerate(prompts):
            try:
                texts.append(with_tools(locate_images(as_prompt(prompt)), definitions))
                images_by_digest(texts[-1])  # so that an image's error names its prompt
            except UserError as error:
                raise UserError(f"Cannot read the prompt at index {index}: {error}.") from None
        chat_format = self._engine.model.chat_format
        chat_format = toolset.add_to(chat_format) if toolset else chat_format
        chat_format = for_generation(chat_format, texts, options.thinking)
        requests = [
            build_request(chat_format, text, (seed, index), samples)
            for index, text in enumerate(texts)
        ]
        for index, request in enumerate(requests):
            self._check_length(len(request.tokens), f"The prompt at index {index}")
        return requests, chat_format, toolset

    def _check_length(self, tokens: int, name: str) -> None:
        if tokens > self._max_prompt_tokens:
            raise UserError(
                f"{name} has {tokens:,} tokens, and the limit is {self._max_prompt_tokens:,}. "
                "Shorten it, or raise max_prompt_tokens in from_pretrained."
            )
