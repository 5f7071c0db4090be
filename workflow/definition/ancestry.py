"""Checks at build time which steps are ancestors of which, without listing every step's ancestors."""

from collections.abc import Iterable, Sequence
from typing import Final

from .definition import Definition

_CANDIDATES_PER_PASS: Final = 4096


def not_ancestors(definition: Definition, pairs: Iterable[tuple[int, int]]) -> set[tuple[int, int]]:
    """Those of the (candidate, step) pairs in which the candidate is not an ancestor of the step.

    One pass down the graph answers for thousands of candidates, each a bit in an integer.
    """
    rank = definition.rank
    askers: dict[int, list[int]] = {}
    for candidate, step in pairs:
        askers.setdefault(candidate, []).append(step)
    candidates = sorted(askers, key=rank.__getitem__)
    wrong: set[tuple[int, int]] = set()
    for start in range(0, len(candidates), _CANDIDATES_PER_PASS):
        batch = candidates[start : start + _CANDIDATES_PER_PASS]
        last = max(rank[step] for candidate in batch for step in askers[candidate])
        bits = {candidate: 1 << place for place, candidate in enumerate(batch)}
        reached = _spread(definition, bits, definition.order[rank[batch[0]] : last + 1])
        for candidate, bit in bits.items():
            wrong.update(
                (candidate, step)
                for step in askers[candidate]
                if step == candidate or not reached.get(step, 0) & bit
            )
    return wrong


def _spread(definition: Definition, bits: dict[int, int], span: Sequence[int]) -> dict[int, int]:
    reached: dict[int, int] = {}
    for index in span:
        mask = bits.get(index, 0)
        for predecessor in definition.steps[index].predecessors:
            if inherited := reached.get(predecessor):
                # Sharing the integer keeps a long chain from copying it at every step.
                mask = mask | inherited if mask else inherited
        if mask:
            reached[index] = mask
    return reached
