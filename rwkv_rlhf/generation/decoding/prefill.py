"""Prefills prompts as a prefix tree, in passes of bounded size, starting from cached states."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rwkv_rlhf.generation.decoding.prefix_cache import PrefixCache
from rwkv_rlhf.generation.decoding.requests import Prefix, Request
from rwkv_rlhf.generation.decoding.state_pool import StatePool
from rwkv_rlhf.models import State
from rwkv_rlhf.packing import (
    MIN_TOKENS_SAVED,
    NO_IMAGES,
    Chunk,
    Images,
    PackedBatch,
    Span,
    TokenKind,
    cut,
    pack_segments,
    prefix_forest,
    span,
)

MAX_TOKENS_IN_A_PASS = 4096

Network = Callable[[PackedBatch, State | None], tuple[Tensor, State]]


@dataclass(eq=False)
class _Segment:
    """A node of the prefix tree: a run of tokens that one or more texts share."""

    tokens: Span
    parent: "_Segment | None" = None
    children: list["_Segment"] = field(default_factory=list)
    prefix: Prefix | None = None  # the model's state after those of its tokens that it has read


class Prefiller:
    """Runs prompts through the model, reusing cached prefix states."""

    def __init__(
        self,
        pool: StatePool,
        before_pass: Callable[[], None] | None,
        network: Network | None = None,
    ) -> None:
        """Creates the prefiller. Any `network` runs in place of the model's `hidden_states`."""
        self.pool, self.model, self.before_pass = pool, pool.model, before_pass
        self._network = network
        self.cache = PrefixCache(pool.count_bytes)
        self.tokens_read = 0

    def prefill(self, requests: Sequence[Request]) -> list[Prefix]:
        """Runs the requests' tokens through the model, and returns the `Prefix` after each.

        It starts from cached states where it can, and caches the new ones.
        """
        texts = list(map(_tokens_to_read, requests))
        unread: dict[Prefix | None, dict[int, Span]] = defaultdict(dict)  # by what they follow
        for index, (request, text) in enumerate(zip(requests, texts, strict=True)):
            start, known = (request.after.prefix, 0) if request.after else self.cache.find(text)
            unread[start][index] = text[known:]
            # Later prompts may diverge from a cached one at the same point, so keep a state there.
            overlap = 0 if request.after else self.cache.longest_overlap(text)
            if overlap - known >= MIN_TOKENS_SAVED:
                unread[start][len(texts) + index] = text[known:overlap]

        images = {digest: x for request in requests for digest, x in request.images.items()}
        leaves = self._read(unread, images)
        reusable = [
            entry
            for index, request in enumerate(requests)
            if not request.after
            for entry in _prefixes(leaves[index], texts[index])
        ]
        for tokens, prefix in sorted(reusable, key=lambda entry: -len(entry[0])):
            self.cache.add(tokens, prefix)  # the shortest last, as they are the likeliest to recur
        return [next(_prefixes(leaves[index], text))[1] for index, text in enumerate(texts)]

    def extend(
        self, starts: Sequence[Prefix | None], texts: Sequence[Span], images: Images = NO_IMAGES
    ) -> list[Prefix]:
        """Runs each text through the model from its start state, and returns the new `Prefix`es.

        A start of None means the beginning of a text. The cache is not used.
        """
        unread: dict[Prefix | None, dict[int, Span]] = defaultdict(dict)
        for index, (start, text) in enumerate(zip(starts, texts, strict=True)):
            unread[start][index] = text
        leaves = self._read(unread, images)
        return [next(_prefixes(leaves[index], text))[1] for index, text in enumerate(texts)]

    def _read(
        self, unread: dict[Prefix | None, dict[int, Span]], images: Images
    ) -> dict[int, _Segment]:
        """Runs texts through the model as a prefix tree, and returns each text's last segment.

        `unread` maps each start state to the texts that follow it, by index.
        """
        segments, leaves = list[_Segment](), dict[int, _Segment]()
        for start, rests in unread.items():
            top = _Segment(span([], TokenKind.PROMPT), prefix=start)
            leaves |= zip(rests, _grow_tree(top, list(rests.values())), strict=True)
            for root in top.children:
                root.prefix = start
            segments += top.children
        parents = [-1] * len(segments)
        for index, segment in enumerate(segments):  # the list grows, level by level
            segments += segment.children
            parents += [index] * len(segment.children)
        if segments:
            batch = pack_segments([segment.tokens for segment in segments], parents, [0], images)
            limit = min(
                self.model.chunking.max_tokens or MAX_TOKENS_IN_A_PASS, MAX_TOKENS_IN_A_PASS
            )
            for chunk in cut(batch, limit):
                self._read_chunk(chunk, segments)
        return leaves

    def _read_chunk(self, chunk: Chunk, segments: Sequence[_Segment]) -> None:
        """Runs one forward pass, and updates the `prefix` of each segment that it has read from."""
        starts = [segments[source].prefix for source in chunk.sources]
        batch, state = self.model.continue_from(
            chunk.batch.to(self.model.device), [start and start.state for start in starts]
        )
        if self.before_pass:
            self.before_pass()
        hidden, final = (self._network or self.model.hidden_states)(batch, state)
        states = self.model.split_state(final, range(len(chunk.segments)))
        for index, own, last in zip(chunk.segments, states, hidden[batch.last], strict=True):
            segments[index].prefix = Prefix(own, last)
        self.tokens_read += len(batch.tokens)


def _tokens_to_read(request: Request) -> Span:
    replayed = request.after.unread if request.after else ()
    return span([*replayed, *request.tokens], TokenKind.PROMPT)


def _grow_tree(top: _Segment, texts: Sequence[Span]) -> list[_Segment]:
    """Adds the texts as a prefix tree below `top`, and returns each text's last segment.

    The tree has no empty segments.
    """
    distinct = {text.tobytes(): text for text in texts}
    spans, parents, leaves = prefix_forest(list(distinct.values()))
    segments: list[_Segment] = []
    for tokens, parent in zip(spans, parents, strict=True):
        above = top if parent < 0 else segments[parent]
        if len(tokens):
            above.children.append(_Segment(tokens, above))
        segments.append(above.children[-1] if len(tokens) else above)
    leaf_of = dict(zip(distinct, leaves, strict=True))
    return [segments[leaf_of[text.tobytes()]] for text in texts]


def _prefixes(segment: _Segment | None, text: Span) -> Iterator[tuple[Span, Prefix]]:
    """Walks from a text's last segment up to the root of the prefix tree.

    For each segment, it yields the text up to that segment's end, and the model's state there.
    """
    while segment and segment.prefix:
        yield text, segment.prefix
        text = text[: len(text) - len(segment.tokens)]
        segment = segment.parent
