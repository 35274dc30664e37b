"""Samples as rows of integers, so that thousands of candidates are made and scored without walking the space."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from ...mutators import SearchSpace
from ...space.decision import Decision, InputDecision, Sample

Rows: TypeAlias = np.ndarray
"""One candidate to a row and one gene to a column: the number of the gene's value, or `UNUSED`."""

UNUSED = -1
_WAVES = ((0.7, 0.8), (2.0, 0.15), (5.0, 0.05))  # half-turns over a number's range, and each one's share of variance


class Gene:
    """A label, or one input of a label that picks several. It has the values of every branch met so far.

    Attributes:
        column: Its place in a row.
        subset_label: Of an input: the label that picks it.
        values: What a sample may hold for it. A value's position here is its code.
        codes: The code of each value, by its repr.
        order: If the values are numbers: their codes, from the smallest to the largest.
        ranks: Each code's position in `order`, or without an order the code itself.
    """

    def __init__(self, column: int, subset_label: str | None = None) -> None:
        self.column = column
        self.subset_label = subset_label
        self.values: list[Any] = []
        self.codes: dict[str, int] = {}
        self.order: np.ndarray | None = None
        self.ranks = np.arange(0)
        self._numeric = True

    def code_at(self, rank: int) -> int:
        """The inverse of `ranks`."""
        return rank if self.order is None else self.order[rank]

    def extend(self, values: Sequence[object], numeric: bool) -> bool:
        """Add the values that are new, and say whether there were any."""
        before = len(self.values)
        for value in values:
            if repr(value) not in self.codes:
                self.codes[repr(value)] = len(self.values)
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
        self.space = space
        self.rng = rng
        self.numpy_rng = np.random.default_rng(rng.getrandbits(64))
        self.genes: list[Gene] = []
        self.version = 0
        self._value_genes: dict[str, Gene] = {}
        self._input_genes: dict[str, list[Gene]] = defaultdict(list)
        self._decisions: dict[str, Decision] = {}
        self._tables_version = -1
        for decision in space.decisions.values():
            self._add_genes(decision)

    def _add_genes(self, decision: Decision) -> None:
        label = decision.label
        if self._decisions.get(label) is decision:
            return
        self._decisions[label] = decision
        if _is_subset(decision):
            genes = self._input_genes[label]
            while len(genes) < len(decision.candidates):
                genes.append(self._new_gene(subset_label=label))
                self._extend(genes[-1], [False, True], numeric=False)
            return
        if label not in self._value_genes:
            self._value_genes[label] = self._new_gene()
        options = [decision.stored_option(index) for index in range(decision.size)]
        self._extend(self._value_genes[label], options, decision.numeric)

    def _new_gene(self, subset_label: str | None = None) -> Gene:
        self.genes.append(Gene(len(self.genes), subset_label))
        return self.genes[-1]

    def _extend(self, gene: Gene, values: Sequence[object], numeric: bool) -> None:
        if gene.extend(values, numeric):
            self.version += 1

    def encode(self, sample: Sample) -> Rows:
        """The row of one sample."""
        row, complete = self._encode(sample)
        if not complete:  # a branch that no walk of ours has reached
            for label in self.space.nearest(sample):
                self._add_genes(self.space.decisions[label])
            row, _ = self._encode(sample)
        return row

    def _encode(self, sample: Sample) -> tuple[Rows, bool]:
        """The row, and whether the genes could hold all of the sample."""
        row = [UNUSED] * len(self.genes)
        complete = True
        for label, value in sample.items():
            gene = self._value_genes.get(label)
            code = gene.codes.get(repr(value)) if gene else None
            if gene and code is not None:
                row[gene.column] = code
            elif label in self._input_genes and isinstance(value, list):
                for index, gene in enumerate(self._input_genes[label]):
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
            self._add_genes(decision)
            if _is_subset(decision):
                wanted = [code_of(gene) for gene in self._input_genes[decision.label][: len(decision.candidates)]]
                return self._subset(decision, wanted)
            gene = self._value_genes[decision.label]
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

    def _subset(self, decision: InputDecision, wanted: list[int]) -> int:
        """The option that is nearest to `wanted`, which has the code of each input's gene."""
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
        self._update_tables()
        return (rows + 1) @ self._salts

    def mutants(self, parents: Rows, count: int, changes: float = 1.0) -> Rows:
        """`count` copies of `parents`, each changed in at least one gene that it uses, and `changes` on average."""
        self._update_tables()
        rows = parents[self.numpy_rng.integers(len(parents), size=count)]
        if not self.genes:
            return rows
        changeable = (rows != UNUSED) & (self._sizes > 1)
        lots = np.where(changeable, self.numpy_rng.random(rows.shape), 2.0)  # the smallest in a row always changes
        rate = np.minimum((changes - 1) / np.maximum(changeable.sum(axis=1, keepdims=True), 1), 1)
        changed = self.numpy_rng.random(rows.shape) < rate
        changed[np.arange(count), lots.argmin(axis=1)] = True
        row_numbers, columns = np.nonzero(changed & changeable)
        rows[row_numbers, columns] = self._other_codes(rows[row_numbers, columns], columns)
        return rows

    def _other_codes(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For each code of the gene in that column, another. A number more often moves to a near one than anywhere."""
        sizes = self._sizes[columns]
        starts = self._starts[columns]
        ranks = self._ranks[starts + codes]
        anywhere = (ranks + self.numpy_rng.integers(1, sizes)) % sizes
        steps = np.ceil(np.abs(self.numpy_rng.normal(size=len(sizes))) * sizes / 12).astype(int)
        nearby = np.clip(ranks + steps * self.numpy_rng.choice((-1, 1), len(sizes)), 0, sizes - 1)
        stays_near = self._ordered[columns] & (nearby != ranks) & (self.numpy_rng.random(len(sizes)) < 0.6)
        return self._orders[starts + np.where(stays_near, nearby, anywhere)]

    def crossovers(self, parents: Rows, count: int) -> Rows:
        """`count` rows that each take every gene from one of two `parents`."""
        first, second = parents[self.numpy_rng.integers(len(parents), size=(2, count))]
        swapped = (self.numpy_rng.random(first.shape) < 0.5) & (first != UNUSED) & (second != UNUSED)
        first[swapped] = second[swapped]
        return first

    def features(self, rows: Rows) -> np.ndarray:
        """Rows as vectors that are near where candidates are alike. `blocks()` says which columns belong together.

        Labels with the same candidates also get their sum, so that what is learned about an operation in one place
        carries over to the others.
        """
        self._update_tables()
        parts = [table[codes] for table, codes in zip(self._tables, rows.T, strict=True)]
        sums = [sum(parts[column] for column in family) / len(family) ** 0.5 for family in self._families]
        return np.hstack([*parts, *sums, np.zeros((len(rows), 0))])

    def blocks(self) -> np.ndarray:
        """For each column of `features`, the number of its block. A block is as relevant as a whole."""
        self._update_tables()
        return self._blocks

    def genes_summed(self) -> np.ndarray:
        """For each column of `features`, how many genes it sums."""
        self._update_tables()
        return self._genes_summed

    def _update_tables(self) -> None:
        if self._tables_version == self.version:
            return
        self._tables_version = self.version
        self._make_feature_tables()
        self._make_mutation_tables()
        self._salts = np.random.default_rng(0).integers(2**62, size=len(self.genes))

    def _make_feature_tables(self) -> None:
        embeddings = [gene.embedding() for gene in self.genes]
        self._tables = [table for table, _ in embeddings]
        alike = defaultdict(list)
        for gene in self.genes:
            alike[(gene.subset_label, gene.order is None, *gene.codes)].append(gene.column)
        self._families = [family for family in alike.values() if len(family) > 1]  # genes with the same values
        columns = [*range(len(self.genes)), *(family[0] for family in self._families)]
        widths = [width for column in columns for width in embeddings[column][1]]
        self._blocks = np.repeat(np.arange(len(widths)), widths)
        members = [1] * len(self.genes) + [len(family) for family in self._families]
        self._genes_summed = np.repeat(members, [self._tables[column].shape[1] for column in columns])

    def _make_mutation_tables(self) -> None:
        """The ranks and orders of all genes, end to end. A gene's stretch begins at its entry of `_starts`."""
        self._sizes = np.array([len(gene.values) for gene in self.genes], dtype=np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._ordered = np.array([gene.order is not None for gene in self.genes])
        self._ranks = np.array([rank for gene in self.genes for rank in gene.ranks])
        self._orders = np.array([code for gene in self.genes for code in np.argsort(gene.ranks)])


def _is_subset(decision: Decision) -> TypeGuard[InputDecision]:
    return isinstance(decision, InputDecision) and decision.n_chosen != 1
