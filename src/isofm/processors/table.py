"""Tables: numbers, categories, dates and missing cells."""

import math
from typing import Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn

from isofm.data import Dataset, Schema
from isofm.data.storage import Array
from isofm.data.structure import compute_residuals
from isofm.processors.array import ArrayProcessor
from isofm.processors.base import DataProcessor
from isofm.processors.column import ColumnTransform
from isofm.processors.constraints import RowConstraints

ONE_HOT_SCALE = 2.0  # so that the flow decides categories and ranks at about the same times
KNOWN = "known"
"""The name of the network input that `TableProcessor.encode_known` gives."""
MASKED_ROW_FRACTION = 0.3  # of the training rows, which have some cells given
MIN_RANK = 1e-6


class TableProcessor(DataProcessor):
    """Model space is a standard normal rank for each column with intervals, then one-hot modes.

    A column with one mode, or whose parent determines its mode, has no one-hot vector.
    """

    is_stochastic = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        assert schema.table is not None
        self.table = schema.table
        all_modes = list(enumerate(self.table.modes))
        # A constant table still needs one dimension.
        self.ranked = [index for index, modes in all_modes if modes.intervals] or [0]
        self.one_hot = [index for index, modes in all_modes if modes.count > 1 and modes.parent is None]
        self.category_sizes = tuple(self.table.modes[index].count for index in self.one_hot)
        self.transforms = [ColumnTransform(modes) for modes in self.table.modes]
        self.columns = nn.ModuleList(self.transforms)
        self.bounds = nn.Buffer(torch.zeros(len(all_modes), 2, dtype=torch.float64))

    @property
    def model_shape(self) -> tuple[int, ...]:
        return (len(self.ranked) + sum(self.category_sizes),)

    def fit(self, data: Dataset) -> Self:
        """In fine-tuning, a column keeps its quantiles unless `data` exceeds their range."""
        for index, transform in enumerate(self.transforms):
            values, (low, high) = np.array(data.examples[:, index]), self.bounds[index].tolist()
            if low < high and not ((values < low) | (values > high)).any():
                continue
            transform.fit(self._get_modelled_values(data.examples, index))
            self.bounds[index] = torch.tensor([np.fmin.reduce(values), np.fmax.reduce(values)]).nan_to_num()
        return self

    def encode(self, examples: Tensor) -> Tensor:
        """Tied values get their mean rank."""
        assigned, lower, upper = self._transform(examples.numpy(force=True))
        return self._assemble(assigned, (lower + upper) / 2).to(examples.device)

    def encode_for_training(
        self, examples: Tensor, vector: Tensor | None, rng: np.random.Generator, *, masks_cells: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Ties are broken at random, so that every rank is exactly normal."""
        values = examples.numpy()
        assigned, lower, upper = self._transform(values)
        x = self._assemble(assigned, rng.uniform(lower, upper))
        if not masks_cells:
            return x, {}
        is_masked = rng.random((len(values), 1)) < MASKED_ROW_FRACTION
        is_known = is_masked & (rng.random(values.shape) < np.sqrt(rng.random((len(values), 1))))
        known = self.encode_known(np.where(is_known, values, np.nan), is_masked & ~np.isnan(values))
        count = len(self.ranked)
        x[:, :count] = known[:, -count:].where(known[:, :count] > 0, x[:, :count])
        return x, {KNOWN: known}

    def encode_known(self, known: Array, is_present: Array) -> Tensor:
        """The network's input for generating the other cells of each row.

        Args:
            known: (B, C) values, with NaN for those to generate.
            is_present: (B, C), true for the cells that must not be generated as missing.

        Returns:
            (B, D + R): a flag for each of the R known ranks, a flag for each excluded mode, and the ranks.
        """
        assigned, lower, upper = self._transform(known)
        excluded = {
            index: np.zeros((len(known), self.table.modes[index].count), bool) for index in self.one_hot
        }
        for index, modes in enumerate(self.table.modes):
            if modes.count == 1:
                continue
            owner = index if modes.parent is None else modes.parent
            own_modes = np.array(modes.mode_by_parent or range(modes.count))
            has_mode = ~np.isnan(self._get_modelled_values(known, index)) & (assigned[:, index] >= 0)
            is_excluded = has_mode[:, None] & (own_modes != assigned[:, [index]])
            is_excluded |= is_present[:, [index]] & modes.has_missing & (own_modes == modes.count - 1)
            is_excluded |= excluded[owner]
            is_satisfiable = ~is_excluded.all(1)  # known cells may contradict the training data
            excluded[owner][is_satisfiable] = is_excluded[is_satisfiable]
        has_rank = (upper - lower < 1)[:, self.ranked]
        ranks = ndtri((lower + upper)[:, self.ranked] / 2)
        return torch.from_numpy(np.hstack([has_rank, *excluded.values(), ranks], dtype=np.float32))

    def decode(self, x: Tensor, known: Tensor | None = None) -> Tensor:
        """The cells of `known`, (B, C), that are not NaN are returned unchanged."""
        normal, *scores = x.cpu().split([len(self.ranked), *self.category_sizes], 1)
        ranks = dict(zip(self.ranked, ((1 + (normal / math.sqrt(2)).erf()) / 2).unbind(1), strict=True))
        assigned = {index: score.argmax(1) for index, score in zip(self.one_hot, scores, strict=True)}
        zeros, generated = torch.zeros_like(normal[:, 0], dtype=torch.int64), []
        for index, transform in enumerate(self.transforms):
            if (parent := transform.modes.parent) is not None:
                assigned[index] = torch.tensor(transform.modes.mode_by_parent)[assigned[parent]]
            generated.append(transform.inverse_transform(assigned.get(index, zeros), ranks.get(index, zeros)))
        return RowConstraints(self.table, self.bounds, generated, known).apply()

    def _get_modelled_values(self, examples: Array, index: int) -> Array:
        for relation in self.table.relations:
            if relation.target == index:
                return compute_residuals(relation, examples)
        return np.array(examples[:, index])

    def _transform(self, examples: Array) -> list[Array]:
        """The modes and the bounds of the ranks, each (B, C)."""
        columns = [
            transform.transform(self._get_modelled_values(examples, index))
            for index, transform in enumerate(self.transforms)
        ]
        return [np.column_stack(parts) for parts in zip(*columns, strict=True)]

    def _assemble(self, assigned: Array, ranks: Array) -> Tensor:
        normal = ndtri(ranks[:, self.ranked].clip(MIN_RANK, 1 - MIN_RANK))
        one_hot = [
            assigned[:, [index]] == np.arange(size)
            for index, size in zip(self.one_hot, self.category_sizes, strict=True)
        ]
        x = np.hstack([normal, *one_hot], dtype=np.float32)
        x[:, len(self.ranked) :] *= ONE_HOT_SCALE
        return torch.from_numpy(x)


class NumericTableProcessor(ArrayProcessor):
    """For a table that is read as an array: standardizes each column, and keeps integer columns integers."""

    def decode(self, x: Tensor) -> Tensor:
        values = super().decode(x)
        is_integer = torch.tensor(self.schema.integer_columns, device=values.device)
        return values.round().where(is_integer, values)
