"""Finding the card that fails trials. It ends them fastest, so it is always the emptiest, and would take most of them.

A failure counts against a card only once the same trial has succeeded on another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from ..base import Outcome

_MOST_STRIKES = 3  # in a row, after which a card is set aside
_MOST_MOVES = 2  # of one trial, which by then is the likely cause
_SUSPICIOUS_STREAK = 3  # failures of any kind in a row


class CardHealth:
    """Follows how trials end on the cards with these `indices`."""

    def __init__(self, indices: Iterable[int]) -> None:
        self.set_aside: set[int] = set()
        """The cards that take no more trials, unless a trial fits on no other."""
        self._streaks = dict.fromkeys(indices, 0)
        self._strikes: Counter[int] = Counter()

    def suspects(self, gpus: Collection[int], outcome: Outcome, failed_on: Collection[int]) -> bool:
        """Whether a trial that has just ended on `gpus`, after failing on the cards `failed_on`, should try others."""
        from ..._util.torch_compat import may_be_gpus_fault

        if outcome.status != 'failed' or outcome.out_of_memory:
            return False
        if may_be_gpus_fault(outcome.error or ''):
            return len(failed_on) < _MOST_MOVES * len(gpus)
        is_on_a_streak = all(self._streaks[index] + 1 >= _SUSPICIOUS_STREAK for index in gpus)
        return is_on_a_streak and not failed_on and 0 in self._streaks.values()

    def ended(self, gpus: Collection[int], outcome: Outcome, failed_on: Collection[int]) -> list[int]:
        """Hear of an attempt's end. Returns the cards that are set aside because of it."""
        if outcome.status == 'failed':
            for index in gpus:
                self._streaks[index] += 1
            for index in failed_on:  # it fails elsewhere too
                self._streaks[index] = max(0, self._streaks[index] - 1)
            return []
        if outcome.status == 'rejected':
            return []
        self._strikes.update(failed_on)
        for index in gpus:
            self._streaks[index] = 0
            self._strikes[index] = 0
        struck_out = sorted({index for index in failed_on if self._strikes[index] >= _MOST_STRIKES} - self.set_aside)
        self.set_aside.update(struck_out)
        return struck_out
