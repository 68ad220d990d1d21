"""Reads a YAML config file."""

from copy import deepcopy
from functools import lru_cache
from itertools import chain
from typing import Any

import yaml

from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.support import bundled

_MAX_DEPTH, _MAX_VALUES = 64, 100_000
TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that also rejects duplicate keys, and limits nesting depth and size."""

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = 0
        # Each node's number of values and its depth, with aliases expanded.
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            self._refuse(TOO_DEEP)
        is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if is_alias and id(node) not in self._sizes:  # an alias of its own ancestor
            self._refuse(TOO_DEEP)
        if not is_alias:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            children = chain(*children) if isinstance(node, yaml.MappingNode) else children
            counts, depths = zip(
                (1, 0), *(self._sizes[id(child)] for child in children), strict=True
            )
            self._sizes[id(node)] = (sum(counts), max(depths) + 1)
        count, depth = self._sizes[id(node)]
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            self._refuse(TOO_DEEP if depth > _MAX_DEPTH else f"it has over {_MAX_VALUES:,} values")
        return node

    def _refuse(self, problem: str) -> None:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                problem = f"{key.value} is there twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_config_file(source: str) -> dict[str, Any]:
    """Returns the unvalidated content of a YAML config, given by path or as `bundled:NAME`."""
    path = bundled.resolve(source)
    if not path.is_file():
        shipped = sorted(
            bundled.PREFIX + path.name for path in bundled.folder("configs").glob("*.yaml")
        )
        raise UserError(f"There is no config file {source}. These ship: {', '.join(shipped)}.")
    config = parse_yaml(path.read_bytes(), source)  # as bytes, so a byte-order mark counts
    if not isinstance(config, dict):
        raise UserError(f"{source} must hold options, such as `data: {{train: pairs.jsonl}}`.")
    trainer = config.get("trainer")
    if (
        "format_version" in config
        and isinstance(trainer, dict)
        and trainer.get("strategy") == "fsdp2"
    ):
        trainer["strategy"] = "fsdp"  # a stored config.yaml may name this strategy fsdp2
    return config


def parse_yaml(content: bytes | str, name: str) -> Any:
    """Returns the value of a YAML text, or raises a UserError that calls the text `name`."""
    try:
        return deepcopy(_load(content))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = (
            f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        )
        raise UserError(f"{name} is not valid YAML: {cause}.") from error


@lru_cache(maxsize=4)
def _load(content: bytes | str) -> Any:
    """Parses YAML. It is cached, since a run rereads its `config.yaml` before each write."""
    return yaml.load(content, _Loader)
