"""Where to look once a search has settled on a local optimum."""

from __future__ import annotations

import itertools

import numpy as np

from .encoding import UNUSED, Encoding, Rows

_FAR = 0.6  # the share of its genes in which a far candidate differs
_MOST_PAIRS = 100


def is_far(encoding: Encoding, rows: Rows, center: Rows) -> np.ndarray:
    """Which of `rows` differ from the row `center` in most of the genes that either uses."""
    differs = encoding.differences(rows, center) == 1
    return differs.sum(axis=1) >= _FAR * ((rows != UNUSED) | (center != UNUSED)).sum(axis=1)


def swaps(encoding: Encoding, parents: Rows) -> Rows:
    """`parents` with the values of two like genes exchanged: the same parts, in other places.

    One change at a time seldom gets there, since the candidate in between lacks one part and has another twice.
    """
    pairs = [pair for family in encoding.families() for pair in itertools.combinations(family, 2)]
    swapped = [parents[:0]]
    for first, second in encoding.rng.sample(pairs, min(len(pairs), _MOST_PAIRS)):
        rows = parents[(parents[:, [first, second]] != UNUSED).all(axis=1)]
        rows[:, [first, second]] = rows[:, [second, first]]
        swapped.append(rows)
    return np.vstack(swapped)
