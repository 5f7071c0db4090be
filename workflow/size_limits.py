"""The sizes past which input is refused."""

from dataclasses import dataclass, fields

from .errors import InvalidInput
from .messages import show

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True, slots=True)
class Limits:
    """Each limit is checked before any work is done, and is named in its error."""

    value_bytes: int = 256 * MIB
    """One payload, result or context value, as JSON, with bytes at their own length."""
    value_depth: int = 100
    request_bytes: int = 32 * MIB
    """An HTTP request's body, after decompression."""
    steps: int = 100_000
    """Steps in a definition, with those of the children that it declares."""
    edges: int = 1_000_000
    fan_out_items: int = 100_000
    gathered_bytes: int = 128 * MIB
    """Values gathered into one: the results of a fan-out or chord, a definition, or a context.
    A value that is stored apart counts as its reference."""
    nesting: int = 32
    """Levels of sub-workflow beneath the top one."""
    remote_context_bytes: int = 64 * MIB
    error_bytes: int = 16 * KIB
    """Longer error text is cut, not refused."""
    batch_jobs: int = 1_000
    page_items: int = 100
    inline_bytes: int = 4 * MIB
    """One value that is never stored apart: metadata, progress, or one in a definition or a schedule."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and value.is_integer():  # Such as 1e6.
                object.__setattr__(self, field.name, value := int(value))
            least = 0 if field.name in ("edges", "nesting") else 1
            if type(value) is not int or not least <= value < 2**63:
                raise InvalidInput(
                    f"Limits: {field.name} must be a whole number from {least} to 2**63-1, not {show(value)}"
                )
        object.__setattr__(self, "inline_bytes", min(self.inline_bytes, self.value_bytes))


DEFAULT_LIMITS = Limits()
