"""Pieces of error messages that every check shares."""

import difflib
import heapq
import reprlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import pairwise, takewhile
from string import digits

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100
_BRIEF.maxlevel = 2

_PATH_ENDS_SHOWN = 6
_NAMES_COMPARED = 200


def show(value: object) -> str:
    """A repr short enough for a message, whatever the value."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length():,} bits"
    return _BRIEF.repr(value)


def show_time(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def printable(text: str) -> str:
    """One line, with control characters written out so that none reaches a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show_path(path: Sequence[str | int]) -> str:
    """Writes a place inside a value as `items[2].price`."""
    if len(path) > 2 * _PATH_ENDS_SHOWN:
        return f"{show_path(path[:_PATH_ENDS_SHOWN])} ... {show_path(path[-_PATH_ENDS_SHOWN:])}"
    parts = [
        f".{part}" if isinstance(part, str) and part.isidentifier() and len(part) < 100 else f"[{show(part)}]"
        for part in path
    ]
    return "".join(parts).removeprefix(".")


def nearest(word: object, valid: Iterable[str], likeness: float = 0.6) -> str | None:
    if not isinstance(word, str):
        return None
    # Comparing costs the product of the lengths, so only the starts of the likelier names are compared.
    start = word[:48].lower()
    by_start = {name[:48].lower(): name for name in valid}
    pairs = set(pairwise(start))
    likely = heapq.nsmallest(_NAMES_COMPARED, by_start, lambda name: len(pairs ^ set(pairwise(name))))
    matches = difflib.get_close_matches(start, likely, n=1, cutoff=likeness)
    return by_start[matches[0]] if matches else None


def bare(name: str) -> str:
    """The same for `dry_run`, `dryRun`, `dry-run` and `dryrun`."""
    return name.lower().replace("_", "").replace("-", "")


def misspelt(word: str, valid: Iterable[str]) -> str | None:
    """The valid name that the word is surely a typo of, if any. `line2` is not a typo of `line1`."""
    match = nearest(word, [name for name in valid if _within_one_edit(bare(word), bare(name))], likeness=0.85)
    return None if match is None or match.rstrip(digits) == word.rstrip(digits) else match


def _within_one_edit(one: str, other: str) -> bool:
    """A letter is added, dropped, replaced or swapped with the next."""
    same = len(list(takewhile(bool, map(str.__eq__, one, other))))
    one, other = one[same:], other[same:]
    return other in (one[1:], one[1::-1] + one[2:]) or other[1:] in (one, one[1:])


def suggest(word: object, valid: Iterable[str]) -> str:
    """The end of a sentence: the nearest valid word, or all of them if they are few."""
    names = list(valid)
    if (match := nearest(word, names)) is not None:
        return f"; did you mean {show(match)}?"
    return f"; expected one of {', '.join(map(show, names))}" if 0 < len(names) <= 24 else ""


def past_limit(name: str, limit: int, unit: str) -> str:
    return f"the limit is {limit:,} {unit} (raise it with Limits({name}=...))"
