"""The options of tools and environments."""

from dataclasses import dataclass, field

from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """What the model may call, and what answers its turns."""

    functions: list[str] = field(default_factory=list)
    """file.py:name or module:name of a function with type hints and a docstring."""
    environment: str | None = None
    """The same, of a class with reset and step. Each episode gets an instance."""
    max_turns: int = ranged(8, 1)
    """The model's turns in an episode. sampling.max_new_tokens counts all, and the results too."""
    max_result_tokens: int = ranged(512, 8)
    """A longer result is cut, and the model is told."""
    timeout: float = ranged(30.0, 0, exclusive=True)
    """Seconds that one call may take."""
    concurrency: int = ranged(64, 1)
    """Calls at a time, on each device. 1 is for tools that are not thread-safe."""

    @property
    def enabled(self) -> bool:
        """Whether replies are episodes."""
        return bool(self.functions or self.environment)
