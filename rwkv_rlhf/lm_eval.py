"""A backend for lm-evaluation-harness, which importing this module registers as `rwkv_rlhf`.

`python -m rwkv_rlhf.lm_eval` is the harness's own command line, with that backend added.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Request
from rwkv_rlhf.generation.likelihood import Likelihood, compute_likelihoods
from rwkv_rlhf.generation.loading import load_policy
from rwkv_rlhf.generation.text_generation import generate_replies
from rwkv_rlhf.models.device import best_device
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.options.validation import from_keywords
from rwkv_rlhf.packing import TokenKind, span
from rwkv_rlhf.support.extras import require_extra
from rwkv_rlhf.text import as_prompt
from rwkv_rlhf.text.reasoning import CLOSE

try:
    import lm_eval.models  # noqa: F401  (it registers the harness's own backends)
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError:
    require_extra("lm-eval", "The backend for lm-evaluation-harness", "lm_eval")
    raise


@register_model("rwkv_rlhf")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Any language model that `Policy.from_pretrained` loads, as a model of the harness.

    `batch_size` and `max_batch_size`, which the harness passes, have no effect: batches are packed
    by their number of tokens. RWKV reads text of any length unless `max_length` is given.
    """

    def __init__(
        self,
        pretrained: str,
        device: str = "auto",
        dtype: str = "auto",
        tokenizer: str | None = None,
        state: str | None = None,
        trust_remote_code: bool = False,
        add_bos_token: bool | None = None,
        max_length: int | None = None,
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: object = None,
    ) -> None:
        super().__init__()
        self._model = load_policy(
            pretrained,
            best_device(device),
            dtype,
            tokenizer=tokenizer,
            state=state,
            trust_remote_code=trust_remote_code,
        )
        self._device, self._name, self._seed = self._model.device, pretrained, seed
        self._text = self._model.chat_format.tokenizer
        self._start = self._text.start_tokens
        if add_bos_token is not None:
            self._start = [self.prefix_token_id] if add_bos_token else []
        positions = self._model.transformers_config().get("max_position_embeddings")
        self._max_length: int | None = max_length or positions
        self._is_chat = False  # whether the harness applies the chat template

    @property
    def eot_token_id(self) -> int:
        return self._text.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._text.encode_rendered(self._text.bos_token or self._text.eos_token)[0]

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        tokens = self._text.encode_rendered(string)
        has_start = tokens[: len(self._start)] == self._start
        return tokens if add_special_tokens is False or has_start else self._start + tokens

    def apply_chat_template(
        self, chat_history: list[dict[str, Any]], add_generation_prompt: bool = True
    ) -> str:
        self._is_chat, chat = True, self._model.chat_format.as_chat()
        *earlier, last = chat_history
        messages = [*earlier, last if add_generation_prompt else last | {"prefix": True}]
        tokens = chat.encode_prompt(as_prompt(messages), with_roles=True)
        if tokens[: len(self._start)] == self._start:
            tokens = tokens[len(self._start) :]
        text = self._text.decode(tokens)
        # The harness moves the space that follows "Assistant:" to the continuation.
        return text + chat.renderer.gap if add_generation_prompt and text.endswith(":") else text

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        totals = []
        for request in console.progress("Scoring", "texts", items=requests):
            tokens = self.tok_encode(request.args[0], add_special_tokens=False)
            length = self._max_length or max(len(tokens), 1)
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, length, 1)
            parts = self._likelihoods([make_disjoint_window(window) for window in windows])
            totals.append(sum(part.log_prob for part in parts))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        by_settings: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            by_settings.setdefault(repr(request.args[1]), []).append(index)
        chat = self._model.chat_format.as_chat()
        engine, texts = Engine(self._model), [""] * len(requests)
        for indices in by_settings.values():
            options = _sampling_options(requests[indices[0]].args[1])
            if self._is_chat:
                options = replace(options, stop=[*options.stop, *chat.stop_strings])
            own = [self._request(requests[at].args[0], at, options) for at in indices]
            generate_replies(engine, own, options, replace(chat, template="plain"))
            for at, request in zip(indices, own, strict=True):
                end_of_reasoning = CLOSE if self._is_chat else None
                texts[at] = postprocess_generated_text(request.texts[0], None, end_of_reasoning)
                self.cache_hook.add_partial("generate_until", requests[at].args, texts[at])
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        found = self._likelihoods([(context, rest) for _, context, rest in requests])
        results = [(each.log_prob, each.is_greedy) for each in found]
        for (key, *_tokens), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Likelihood]:
        """Returns the likelihood of each continuation. Those with the same context fork from it."""
        by_context: dict[tuple[int, ...], list[int]] = {}
        for index, (context, continuation) in enumerate(pairs):
            kept = self._end_of(context or [self.prefix_token_id], len(continuation) - 1)
            by_context.setdefault(tuple(kept), []).append(index)
        groups = (
            [
                np.concatenate(
                    [span(context, TokenKind.PROMPT), span(pairs[at][1], TokenKind.RESPONSE)]
                )
                for at in indices
            ]
            for context, indices in by_context.items()
        )
        order = (index for indices in by_context.values() for index in indices)
        found = dict(zip(order, compute_likelihoods(self._model, groups), strict=True))
        return [found[index] for index in range(len(pairs))]

    def _request(self, context: str, index: int, options: InferenceSamplingOptions) -> Request:
        if self._is_chat:
            context = context.removesuffix(self._model.chat_format.as_chat().renderer.gap)
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        return Request(self._end_of(tokens, options.token_limit()), [(self._seed, index)])

    def _end_of(self, context: list[int], reserved: int) -> list[int]:
        """Truncates a context from the left, as the harness does, to leave `reserved` positions."""
        if not self._max_length or len(context) <= (room := self._max_length - reserved):
            return context
        if room < 1:
            raise UserError(f"A continuation does not fit in max_length, {self._max_length:,}.")
        console.info(f"Warning: a context of {len(context):,} tokens is cut to {room:,}.", "yellow")
        return context[-room:]


def _sampling_options(generation_kwargs: dict[str, Any]) -> InferenceSamplingOptions:
    """Converts a task's `generation_kwargs`, and raises UserError for one that we cannot obey."""
    given = dict(normalize_gen_kwargs(generation_kwargs))
    temperature = float(given.pop("temperature", 1.0))
    own = {
        "temperature": temperature if given.pop("do_sample") else 0.0,
        "stop": [stop for stop in given.pop("until") if stop],
        "max_new_tokens": given.pop("max_gen_toks"),
    }
    return from_keywords(InferenceSamplingOptions, given | own)


if __name__ == "__main__":
    cli_evaluate()
