"""The options of tools and environments."""

from dataclasses import dataclass, field

from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """The tools that the model may call, and the environment that responds to its turns."""

    functions: list[str] = field(default_factory=list)
    """Python functions that the model may call as tools, each as file.py:name or module:name. A
    function needs type hints and a docstring, from which its schema is built."""
    environment: str | None = None
    """Class of a multi-turn environment with reset and step methods, as file.py:name or
    module:name. Each episode gets its own instance. If unset, no environment is used."""
    max_turns: int = ranged(8, 1)
    """Maximum number of model turns in an episode. All its turns and tool results together must
    also fit in sampling.max_new_tokens."""
    max_result_tokens: int = ranged(512, 8)
    """Maximum number of tokens in a tool's result. A longer result is truncated, with a note that
    tells the model so."""
    timeout: float = ranged(30.0, 0, exclusive=True)
    """Time limit, in seconds, for one call of a tool or of the environment."""
    concurrency: int = ranged(64, 1)
    """Maximum number of concurrent tool calls per device. Use 1 if a tool is not thread-safe."""

    @property
    def enabled(self) -> bool:
        """Returns whether tools or an environment are set, so that replies are multi-turn."""
        return bool(self.functions or self.environment)
