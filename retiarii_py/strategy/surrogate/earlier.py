"""What the results of other runs suggest trying: their best candidates, and the values that none of them had."""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from ...space.decision import Sample
from .encoding import UNUSED, Encoding, Gene, Rows

_FEW_NUMBERS = 16  # of up to this many, each is worth a trial; of more, only a stretch that was left out
_WIDE_GAP = 0.25  # as a share of a label's numbers


class SourceRun(NamedTuple):
    """The results of another run, best first."""

    samples: list[Sample]
    rows: list[Rows]
    scores: np.ndarray


def source_of(results: list[tuple[Sample, float]], encoding: Encoding) -> SourceRun:
    """What `Strategy.steer` was given, encoded."""
    ranked = sorted(results, key=lambda result: -result[1])
    samples = [sample for sample, _ in ranked]
    scores = np.clip([score for _, score in ranked], -1e300, 1e300)
    return SourceRun(samples, [encoding.encode(sample) for sample in samples], scores)


def best_samples(sources: list[SourceRun], count: int) -> list[Sample]:
    """The best of each source, then the second best of each, and so on."""
    rounds = itertools.zip_longest(*(source.samples[:count] for source in sources))
    return [sample for samples in rounds for sample in samples if sample is not None][:count]


def untried_values(encoding: Encoding, rows: Rows) -> deque[tuple[Gene, int]]:
    """The codes that none of `rows` has, of the genes that some use, in random order."""
    untried = []
    for gene, codes in zip(encoding.genes, rows.T, strict=True):
        tried = np.unique(codes[codes != UNUSED])
        if len(tried):
            untried += [(gene, code) for code in _untried_codes(gene, tried)]
    encoding.rng.shuffle(untried)
    return deque(untried)


def _untried_codes(gene: Gene, tried: np.ndarray) -> list[int]:
    if gene.order is None or len(gene.values) <= _FEW_NUMBERS:
        return np.setdiff1d(np.arange(len(gene.values)), tried).tolist()
    edges = np.sort(np.concatenate([[0, 1], gene.positions[tried]]))
    middles = ((edges[1:] + edges[:-1]) / 2)[np.diff(edges) > _WIDE_GAP]
    return [int(np.abs(gene.positions - middle).argmin()) for middle in middles]
