"""Samples as rows of integers, so that thousands of candidates are made and scored without walking the space."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...mutators import SearchSpace
from ...space.decision import Decision, InputDecision, Sample

Rows: TypeAlias = np.ndarray
"""One candidate to a row and one gene to a column: the number of the gene's value, or `UNUSED`."""

UNUSED = -1
_WAVES = ((0.7, 0.8), (2.0, 0.15), (5.0, 0.05))  # half-turns over a number's range, and each one's share of variance


class Gene:
    """A label, or one input of a label that picks several. It has the values of every branch met so far."""

    def __init__(self, column: int, kin: str | None = None) -> None:
        self.column, self.kin = column, kin
        self.values: list[Any] = []
        self.codes: dict[str, int] = {}
        self.order: np.ndarray | None = None
        """If the values are numbers: their codes, from the smallest to the largest."""
        self._numeric = True

    def extend(self, values: Sequence[Any], numeric: bool) -> bool:
        """Add the values that are new, and say whether there were any."""
        before = len(self.values)
        for value in values:
            if self.codes.setdefault(repr(value), len(self.values)) == len(self.values):
                self.values.append(value)
        if len(self.values) == before:
            return False
        self._numeric &= numeric
        self.order = np.argsort(self.values, kind='stable') if self._numeric and len(self.values) > 2 else None
        self.ranks = np.arange(len(self.values)) if self.order is None else np.argsort(self.order)
        return True

    def embedding(self) -> tuple[np.ndarray, list[int]]:
        """A unit vector for each value, then zeros for `UNUSED`; and the widths of its blocks of columns."""
        size = len(self.values)
        if self.order is None:
            return np.eye(size + 1, size), [size]
        angles = np.pi * self.ranks / (size - 1)  # by rank, so that a geometric grid is an even one
        waves = [share**0.5 * wave(turns * angles) for turns, share in _WAVES for wave in (np.cos, np.sin)]
        return np.vstack([np.column_stack(waves), np.zeros(len(waves))]), [2] * len(_WAVES)


class Encoding:
    """The genes of a space. They grow as samples reach new branches, and `version` counts each growth."""

    def __init__(self, space: SearchSpace, rng: random.Random) -> None:
        self.space, self.rng = space, rng
        self.numbers = np.random.default_rng(rng.getrandbits(64))
        self.genes: list[Gene] = []
        self.version = 0
        self._values: dict[str, Gene] = {}
        self._inputs: dict[str, list[Gene]] = defaultdict(list)
        self._met: dict[str, Decision] = {}
        self._prepared = -1
        for decision in space.decisions.values():
            self._meet(decision)

    def _meet(self, decision: Decision) -> None:
        label = decision.label
        if self._met.get(label) is decision:
            return
        self._met[label] = decision
        if _is_subset(decision):
            while len(self._inputs[label]) < len(decision.candidates):
                self._inputs[label].append(self._new_gene(kin=label))
                self.version += self._inputs[label][-1].extend([False, True], numeric=False)
            return
        if label not in self._values:
            self._values[label] = self._new_gene()
        options = [decision.stored_option(index) for index in range(decision.size)]
        self.version += self._values[label].extend(options, decision.numeric)

    def _new_gene(self, kin: str | None = None) -> Gene:
        self.genes.append(Gene(len(self.genes), kin))
        return self.genes[-1]

    def encode(self, sample: Sample) -> Rows:
        """The row of one sample."""
        row, complete = self._encode(sample)
        if not complete:  # a branch that no walk of ours has reached
            for label in self.space.nearest(sample):
                self._meet(self.space.decisions[label])
            row, _ = self._encode(sample)
        return row

    def _encode(self, sample: Sample) -> tuple[Rows, bool]:
        row, complete = [UNUSED] * len(self.genes), True
        for label, value in sample.items():
            gene = self._values.get(label)
            if gene and (code := gene.codes.get(repr(value))) is not None:
                row[gene.column] = code
            elif label in self._inputs and isinstance(value, list):
                for index, gene in enumerate(self._inputs[label]):
                    row[gene.column] = int(index in value)
            else:
                complete = False
        return np.array(row, dtype=np.int64), complete

    def decode(self, row: Rows) -> Sample:
        """The candidate that follows `row` where it can, and is random elsewhere. This walks the space."""
        codes = row.tolist()

        def code_of(gene: Gene) -> int:
            return codes[gene.column] if gene.column < len(codes) else UNUSED

        def choose(decision: Decision) -> int:
            self._meet(decision)
            if _is_subset(decision):
                wanted = [code_of(gene) for gene in self._inputs[decision.label][: len(decision.candidates)]]
                return self._subset(decision, wanted)
            gene = self._values[decision.label]
            code = code_of(gene)
            if code == UNUSED:
                return decision.draw(self.rng)
            value = gene.values[code]
            if code < decision.size and decision.stored_option(code) is value:
                return code
            found = (index for index in range(decision.size) if repr(decision.stored_option(index)) == repr(value))
            index = next(found, None)  # in this branch the label may have other candidates
            return decision.draw(self.rng) if index is None else index

        return self.space.walk(choose)

    def _subset(self, decision: Any, wanted: list[int]) -> int:
        if max(wanted) == UNUSED:
            return decision.draw(self.rng)
        ranked = sorted(decision.candidates, key=lambda each: (wanted[each] != 1, self.rng.random()))
        return decision.index(ranked[: wanted.count(1) if decision.n_chosen is None else decision.n_chosen])

    def stack(self, rows: Sequence[Rows] | Rows) -> Rows:
        """Rows as one array with today's columns, whenever each was made."""
        stacked = np.full((len(rows), len(self.genes)), UNUSED)
        for target, row in zip(stacked, rows, strict=True):
            target[: len(row)] = row
        return stacked

    def hashes(self, rows: Rows) -> np.ndarray:
        """A number for each row, which later genes do not change."""
        self._prepare()
        return (rows + 1) @ self._salts

    def mutants(self, parents: Rows, count: int, changes: float = 1.0) -> Rows:
        """`count` copies of `parents`, each changed in at least one gene that it uses, and `changes` on average."""
        self._prepare()
        rows = parents[self.numbers.integers(len(parents), size=count)]
        if not self.genes:
            return rows
        free = (rows != UNUSED) & (self._sizes > 1)
        lots = np.where(free, self.numbers.random(rows.shape), 2.0)
        rate = np.minimum((changes - 1) / np.maximum(free.sum(axis=1, keepdims=True), 1), 1)
        changed = self.numbers.random(rows.shape) < rate
        changed[np.arange(count), lots.argmin(axis=1)] = True
        at = np.nonzero(changed & free)
        sizes, starts = self._sizes[at[1]], self._starts[at[1]]
        ranks = self._ranks[starts + rows[at]]
        anywhere = (ranks + self.numbers.integers(1, sizes)) % sizes
        steps = np.ceil(np.abs(self.numbers.normal(size=len(sizes))) * sizes / 12).astype(int)
        nearby = np.clip(ranks + steps * self.numbers.choice((-1, 1), len(sizes)), 0, sizes - 1)
        local = self._ordered[at[1]] & (nearby != ranks) & (self.numbers.random(len(sizes)) < 0.6)
        rows[at] = self._orders[starts + np.where(local, nearby, anywhere)]
        return rows

    def crossings(self, parents: Rows, count: int) -> Rows:
        """`count` rows that each take every gene from one of two `parents`."""
        first, second = parents[self.numbers.integers(len(parents), size=(2, count))]
        swapped = (self.numbers.random(first.shape) < 0.5) & (first != UNUSED) & (second != UNUSED)
        first[swapped] = second[swapped]
        return first

    def features(self, rows: Rows) -> np.ndarray:
        """Rows as vectors that are near where candidates are alike. `blocks()` says which columns belong together.

        Labels with the same candidates also get their sum, so that what is learned about an operation in one place
        carries over to the others.
        """
        self._prepare()
        parts = [table[codes] for table, codes in zip(self._tables, rows.T, strict=True)]
        sums = [sum(parts[column] for column in family) / len(family) ** 0.5 for family in self._families]
        return np.hstack([*parts, *sums, np.zeros((len(rows), 0))])

    def blocks(self) -> np.ndarray:
        """For each column of `features`, the number of its block. A block is as relevant as a whole."""
        self._prepare()
        return self._blocks

    def members(self) -> np.ndarray:
        """For each column of `features`, how many genes it sums."""
        self._prepare()
        return self._members

    def _prepare(self) -> None:
        if self._prepared == self.version:
            return
        self._prepared = self.version
        embeddings = [gene.embedding() for gene in self.genes]
        self._tables = [table for table, _ in embeddings]
        kin = defaultdict(list)
        for gene in self.genes:
            kin[gene.kin, gene.order is None, *gene.codes].append(gene.column)
        self._families = [family for family in kin.values() if len(family) > 1]
        columns = [*range(len(self.genes)), *(family[0] for family in self._families)]
        widths = [width for column in columns for width in embeddings[column][1]]
        self._blocks = np.repeat(np.arange(len(widths)), widths)
        members = [1] * len(self.genes) + [len(family) for family in self._families]
        self._members = np.repeat(members, [self._tables[column].shape[1] for column in columns])
        self._sizes = np.array([len(gene.values) for gene in self.genes], dtype=np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._ordered = np.array([gene.order is not None for gene in self.genes])
        self._ranks = np.array([rank for gene in self.genes for rank in gene.ranks])
        self._orders = np.array([code for gene in self.genes for code in np.argsort(gene.ranks)])
        self._salts = np.random.default_rng(0).integers(2**62, size=len(self.genes))


def _is_subset(decision: Decision) -> bool:
    return isinstance(decision, InputDecision) and decision.n_chosen != 1
