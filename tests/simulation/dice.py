"""Every choice in a seed, and the trace of what came of them."""

import asyncio
from collections import Counter
from hashlib import sha256
from random import Random

# How likely each is at each opportunity, in a seed that has it at all.
FAULTS = {
    "slow commit": 0.06,
    "slow read": 0.05,
    "failed read": 0.01,
    "store outage": 0.015,
    "commit stored but reported failed": 0.03,
    "crash before a commit": 0.012,
    "crash after a commit": 0.012,
    "crash in a checkpoint": 0.04,
    "crash in a write of bytes": 0.03,
    "crash in recovery": 0.01,
    "crash at any time": 0.1,
    "clean restart": 0.05,
    "lead lost and won again": 0.1,
    "new leader beside the old": 0.15,
    "leader's lease lapses": 0.1,
    "clock steps forward": 0.12,
    "clock steps back": 0.12,
    "request lost": 0.04,
    "reply lost": 0.08,
    "caller hangs up": 0.08,
    "report lost": 0.06,
    "report repeated": 0.15,
    "report delayed past its lease": 0.15,
    "worker dies": 0.04,
}


class Dice(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.counts = Counter()
        self.trace = []
        self.stormy = True
        # With every fault in every seed, the gentler ones would seldom get to do their harm.
        share, force = self.choice((0.3, 0.6, 1)), self.choice((0.5, 1, 2))
        self.faults = {name: chance * force for name, chance in FAULTS.items() if self.random() < share}
        self._loop = asyncio.get_running_loop()

    def chance(self, probability):
        return self.random() < probability

    def strikes(self, fault):
        if self.stormy and fault in self.faults and self.random() < self.faults[fault]:
            self.count(fault)
            return True
        return False

    def span(self, longest):
        """Seconds, spread over three orders of magnitude."""
        return longest * 1000 ** -self.random()

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def count(self, what, *details):
        self.counts[what] += 1
        self.note(what, *details)

    def note(self, *words):
        self.trace.append((self._loop.time(), *words))

    def story(self):
        return [f"{at:11.6f} " + " ".join(map(str, words)) for at, *words in self.trace]

    def digest(self):
        return sha256("\n".join(self.story()).encode()).hexdigest()[:16]
