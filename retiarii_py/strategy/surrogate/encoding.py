"""Samples as rows of integers, so that thousands of candidates are made and scored without walking the space."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from ...errors import SampleError
from ...mutators import SearchSpace
from ...space.decision import Decision, InputDecision, Sample
from ...space.ranges import RangeDecision

Rows: TypeAlias = np.ndarray
"""One candidate to a row and one gene to a column: the number of the gene's value, or `UNUSED`."""

UNUSED = -1
_RANGE_POINTS = 4097  # that stand for a range with more values
_FINE_GRID = 50  # more numbers than this are as good as continuous
_RANGE_STEPS = (0.2, 0.06, 0.02, 0.005)  # how far a mutation moves in a range: one of these, times a normal draw
_OTHER_NUMBER = 0.2  # two numbers differ fully if they are this far apart, as a share of their label's numbers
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

    @property
    def positions(self) -> np.ndarray:
        """Of numbers: where each code lies, from 0 to 1. It goes by rank, so that a geometric grid is an even one."""
        return self.ranks / max(len(self.values) - 1, 1)

    def shares(self) -> np.ndarray:
        """The chance of each code in a draw that knows nothing."""
        return np.full(len(self.values), 1 / len(self.values))

    def code_of(self, value: object) -> int | None:
        """The code of a sample's value, if the gene has one for it."""
        return self.codes.get(repr(value))

    def index_in(self, decision: Decision, code: int) -> int | None:
        """The option of `decision` for `code`. In another branch the label may have other candidates, and none."""
        value = self.values[code]
        if code < decision.size and decision.stored_option(code) is value:
            return code
        found = (index for index in range(decision.size) if repr(decision.stored_option(index)) == repr(value))
        return next(found, None)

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
        angles = np.pi * self.positions
        waves = [share**0.5 * wave(turns * angles) for turns, share in _WAVES for wave in (np.cos, np.sin)]
        return np.vstack([np.column_stack(waves), np.zeros(len(waves))]), [2] * len(_WAVES)


class RangeGene(Gene):
    """One `ValueRange`. Its values are points along the range's scale, and a sample's number gets the nearest."""

    def __init__(self, column: int, decision: RangeDecision) -> None:
        super().__init__(column)
        self._decision = decision
        self.extend([decision.option(index) for index in decision.spread(_RANGE_POINTS)], numeric=True)
        self.order = self.ranks
        self._positions = np.array([decision.position(value) for value in self.values])
        self._edges = (self._positions[1:] + self._positions[:-1]) / 2
        self._met: dict[int, object] = {}
        """The number last encoded near each point. A child that inherits the code gets every digit of it."""

    @property
    def positions(self) -> np.ndarray:
        return self._positions

    def shares(self) -> np.ndarray:
        return np.diff(self._edges, prepend=0, append=1)

    def codes_near(self, positions: np.ndarray | float) -> Any:
        """The inverse of `positions`."""
        return np.searchsorted(self._edges, positions)

    def code_of(self, value: Any) -> int | None:
        try:
            value = self._decision.stored(value)
        except SampleError:
            return None
        code = int(self.codes_near(self._decision.position(value)))
        self._met[code] = value
        return code

    def index_in(self, decision: Decision, code: int) -> int:
        return decision.index(self._met.get(code, self.values[code]))

    def other_codes(self, codes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each of `codes` another: mostly a step of any scale away, and else anywhere."""
        steps = rng.normal(size=len(codes)) * rng.choice(_RANGE_STEPS, len(codes))
        targets = np.where(rng.random(len(codes)) < 0.8, self._positions[codes] + steps, rng.random(len(codes)))
        moved = self.codes_near(targets)
        upwards = (codes == 0) | ((steps > 0) & (codes < len(self.values) - 1))
        return np.where(moved != codes, moved, np.where(upwards, codes + 1, codes - 1))


class Encoding:
    """The genes of a space. They grow as samples reach new branches, and `version` counts each growth."""

    def __init__(self, space: SearchSpace, rng: random.Random) -> None:
        self.space = space
        self.rng = rng
        self.numpy_rng = np.random.default_rng(rng.getrandbits(64))
        self.genes: list[Gene] = []
        self.version = 0
        self._value_genes: dict[str, Gene] = {}
        """The gene of each label, in the branch that was walked last."""
        self._genes_by_meaning: dict[tuple[str, str], Gene] = {}
        """By label and range, since a label may be another range in another branch. Its lists share the range `''`."""
        self._ambiguous: set[str] = set()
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
        meaning = label, decision.allowed() if isinstance(decision, RangeDecision) else ''
        if meaning not in self._genes_by_meaning:
            if label in self._value_genes:
                self._ambiguous.add(label)
            gene = self._new_range_gene(decision) if isinstance(decision, RangeDecision) else self._new_gene()
            self._genes_by_meaning[meaning] = gene
        self._value_genes[label] = self._genes_by_meaning[meaning]
        if not isinstance(decision, RangeDecision):
            options = [decision.stored_option(index) for index in range(decision.size)]
            self._extend(self._value_genes[label], options, decision.numeric)

    def _new_range_gene(self, decision: RangeDecision) -> Gene:
        self.genes.append(RangeGene(len(self.genes), decision))
        self.version += 1
        return self.genes[-1]

    def _new_gene(self, subset_label: str | None = None) -> Gene:
        self.genes.append(Gene(len(self.genes), subset_label))
        return self.genes[-1]

    def _extend(self, gene: Gene, values: Sequence[object], numeric: bool) -> None:
        if gene.extend(values, numeric):
            self.version += 1

    def encode(self, sample: Sample) -> Rows:
        """The row of one sample."""
        row, complete = self._encode(sample)
        if not complete or self._ambiguous.intersection(sample):  # only a walk can tell what branch it is in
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
            code = gene.code_of(value) if gene else None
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
            index = None if code == UNUSED else gene.index_in(decision, code)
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

    def differences(self, rows: Rows, center: Rows) -> np.ndarray:
        """How much each gene of `rows` differs from that of the row `center`: 0 or 1, or between for near numbers."""
        differences = (rows != center).astype(float)
        both_use = (rows != UNUSED) & (center != UNUSED)
        for gene in self.genes:
            if gene.order is not None:
                positions = gene.positions
                gaps = np.abs(positions[rows[:, gene.column]] - positions[center[gene.column]])
                in_part = both_use[:, gene.column] & (gaps < _OTHER_NUMBER)
                differences[in_part, gene.column] = gaps[in_part] / _OTHER_NUMBER
        return differences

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
        others = self._orders[starts + np.where(stays_near, nearby, anywhere)]
        for gene in self.genes:
            if isinstance(gene, RangeGene):
                own = columns == gene.column
                others[own] = gene.other_codes(codes[own], self.numpy_rng)
        return others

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

    def has_ranges(self) -> bool:
        """Whether any gene has so many numbers that neighbours hardly differ."""
        return any(gene.order is not None and len(gene.values) > _FINE_GRID for gene in self.genes)

    def families(self) -> list[list[int]]:
        """The columns of each group of genes that have the same values."""
        self._update_tables()
        return self._families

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
        self._ranks = np.concatenate([np.arange(0), *(gene.ranks for gene in self.genes)])
        self._orders = np.concatenate([np.arange(0), *(np.argsort(gene.ranks) for gene in self.genes)])


def _is_subset(decision: Decision) -> TypeGuard[InputDecision]:
    return isinstance(decision, InputDecision) and decision.n_chosen != 1
