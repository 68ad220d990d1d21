"""Prefills prompts as a prefix tree, in passes of bounded size, starting from cached states."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from rwkv_rlhf.generation.decoding.prefix_cache import PrefixCache
from rwkv_rlhf.generation.decoding.requests import Prefix, Request
from rwkv_rlhf.generation.decoding.state_pool import StatePool
from rwkv_rlhf.packing import (
    MIN_TOKENS_SAVED,
    NO_IMAGES,
    Images,
    Span,
    TokenKind,
    pack_segments,
    prefix_forest,
    span,
)

MAX_TOKENS_IN_A_PASS = 4096


@dataclass(eq=False)
class _Segment:
    """A node of the prefix tree: a run of tokens that one or more texts share."""

    tokens: Span
    parent: "_Segment | None" = None
    children: list["_Segment"] = field(default_factory=list)
    tokens_read: int = 0
    prefix: Prefix | None = None  # the model's state after the first `tokens_read` tokens

    @property
    def start(self) -> Prefix | None:
        """The state that precedes the segment's unread tokens, or None at the start of a text."""
        return self.prefix or (self.parent.prefix if self.parent else None)


class Prefiller:
    """Runs prompts through the model, reusing cached prefix states."""

    def __init__(self, pool: StatePool, before_pass: Callable[[], None] | None) -> None:
        self.pool, self.before_pass = pool, before_pass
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
        ready, leaves = deque[_Segment](), dict[int, _Segment]()
        for start, rests in unread.items():
            top = _Segment(span([], TokenKind.PROMPT), prefix=start)
            leaves |= zip(rests, _grow_tree(top, list(rests.values())), strict=True)
            ready += top.children
        while ready:
            self._read_pass(ready, images)
        return leaves

    def _read_pass(self, ready: deque[_Segment], images: Images) -> None:
        """Runs one forward pass on the `ready` segments and their descendants, within the budget.

        It updates `ready` in place, to the segments that can be read next.
        """
        is_fresh = ready[0].start is None  # a pass has a state for each root, or for none
        queue = deque((segment, -1) for segment in ready if (segment.start is None) == is_fresh)
        others = [segment for segment in ready if (segment.start is None) != is_fresh]
        segments: list[_Segment] = []
        spans, parents, budget = [], [], MAX_TOKENS_IN_A_PASS
        while queue and budget:
            segment, parent = queue.popleft()
            chunk = segment.tokens[segment.tokens_read :][:budget]
            segment.tokens_read += len(chunk)
            budget -= len(chunk)
            following = [segment] if segment.tokens_read < len(segment.tokens) else segment.children
            queue += [(child, len(segments)) for child in following]
            segments.append(segment)
            spans.append(chunk)
            parents.append(parent)

        batch = pack_segments(spans, parents, None, images).to(self.pool.model.device)
        starts = [start.state for segment in segments[: batch.roots] if (start := segment.start)]
        if self.before_pass:
            self.before_pass()
        hidden, states = self.pool.prefill(batch, starts)
        for segment, state, last in zip(segments, states, hidden[batch.last], strict=True):
            segment.prefix = Prefix(state, last)
        self.tokens_read += len(batch.tokens)
        ready.clear()
        ready += [*(segment for segment, _ in queue), *others]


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
    """Yields (tokens so far, `Prefix`) at each segment's end, from the text's last to its first."""
    while segment and segment.prefix:
        yield text, segment.prefix
        text = text[: len(text) - len(segment.tokens)]
        segment = segment.parent
