"""Flattens OpenAssistant's message trees into a row for each set of replies to one message."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rwkv_rlhf.data.files.cells import parse_cell
from rwkv_rlhf.data.files.rows import Row
from rwkv_rlhf.text.message_formats import role_of

Node = Mapping[str, Any]


def flatten_trees(rows: Iterable[Row]) -> Iterator[Row]:
    """Yields a row for each set of replies in a message tree, and all other rows unchanged.

    A tree is either nested in one row, or is a table of messages that name their parents.
    """
    messages: list[Row] = []
    for row in rows:
        values = row.values
        if isinstance(cell := values.get("prompt"), str) and cell[:1] == "{" and "replies" in cell:
            values = values | {"prompt": parse_cell(cell)}
        if (
            "message_id" in values
            and "prompt" not in values
            and "role" in values
            and "text" in values
            and not _replies(values)
        ):
            messages.append(row)
        elif _is_node(values):
            yield from _forks(row.line, values, {})
        elif _is_node(values.get("prompt")):
            yield from _forks(row.line, values["prompt"], values)
        else:
            yield row
    yield from _from_table(messages)


def _from_table(messages: list[Row]) -> Iterator[Row]:
    nodes = {str(row.values["message_id"]): {**row.values, "replies": []} for row in messages}
    if len(nodes) < len(messages) or not any("parent_id" in node for node in nodes.values()):
        yield from messages  # these rows are not a tree
        return
    for node in nodes.values():
        if str(node.get("parent_id")) in nodes:
            nodes[str(node["parent_id"])]["replies"].append(node)
    for row, node in zip(messages, nodes.values(), strict=True):
        if not node.get("parent_id"):
            yield from _forks(row.line, node, {})
        elif str(node["parent_id"]) not in nodes:
            yield Row(row.line, {}, "its parent_id names no message in this file")


def _is_node(value: object) -> bool:
    if not isinstance(value, dict) or not ("replies" in value or "children" in value):
        return False
    return role_of(value) is not None


def _replies(node: Node) -> list[Node]:
    replies = node.get("replies") or node.get("children")
    return (
        [reply for reply in replies if isinstance(reply, dict)] if isinstance(replies, list) else []
    )


def _forks(line: int, root: Node, columns: Mapping[str, Any]) -> Iterator[Row]:
    """Yields a row for each set of replies in a tree, depth first. Rank 0 is the best reply."""
    pending: list[tuple[Node, list[Any]]] = [(root, [])]
    while pending:
        node, before = pending.pop()
        prompt = [*before, {"role": role_of(node) or node.get("role"), "content": _text(node)}]
        groups: dict[str, list[Node]] = {}
        replies = [reply for reply in _replies(node) if role_of(reply) == "assistant"]
        for reply in replies:
            is_ranked = _rank(reply) is not None or len(replies) == 1
            state = "deleted" if _is_deleted(reply) else "ranked" if is_ranked else "unranked"
            groups.setdefault(state, []).append(reply)
        for state, group in (groups or ({} if before else {"ranked": []})).items():
            responses, scores = list(map(_text, group)), [-(_rank(reply) or 0) for reply in group]
            fork = {"prompt": prompt, "responses": responses, "scores": scores, "fork": state}
            yield Row(line, {**columns, **fork})
        pending += [(reply, prompt) for reply in _replies(node)[::-1] if not _is_deleted(reply)]


def _text(node: Node) -> Any:
    return node.get("text", node.get("content"))


def _is_deleted(node: Node) -> bool:
    return str(node.get("deleted")).lower() == "true"


def _rank(node: Node) -> int | None:
    rank = str(node.get("rank")).removesuffix(".0")
    return int(rank) if rank.isdecimal() else None
