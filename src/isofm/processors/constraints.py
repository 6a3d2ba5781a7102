"""Enforcing a table's precision, ranges, relations and orderings in generated rows."""

import torch
from torch import Tensor

from isofm.data.columns import Relation, TableSchema


class RowConstraints:
    """One batch of rows as a list of (B,) float64 columns, which `apply` corrects.

    Args:
        bounds: The lowest and highest training value of each column, (C, 2).
        generated: Each column's values or, for the target of a relation, its residuals.
        known: (B, C) cells that must not change, with NaN for the others.
    """

    def __init__(
        self, table: TableSchema, bounds: Tensor, generated: list[Tensor], known: Tensor | None
    ) -> None:
        self.table, self.bounds, self.generated, self.known = table, bounds, generated, known
        self.columns = list(generated)

    def apply(self) -> Tensor:
        """The valid rows, (B, C)."""
        relations, orderings = self.table.relations, self.table.orderings
        for index, values in enumerate(self.generated):
            self._set_column(index, values)
        for relation in relations:
            self._set_column(relation.target, self._clamp(relation.target, self._predict(relation)))
        # A target that is known, or was clamped to its range, determines its sources instead.
        for relation in reversed(relations):
            self._solve_sources(relation)
        for relation in relations:
            self._set_column(relation.target, self._predict(relation))
        for ordering in orderings:
            lowest, upper = self.columns[ordering.lower] + ordering.gap, self.columns[ordering.upper]
            self._set_column(ordering.upper, lowest.where(upper < lowest, upper))
        for ordering in reversed(orderings) if self.known is not None else ():
            lower, highest = self.columns[ordering.lower], self.columns[ordering.upper] - ordering.gap
            self._set_column(ordering.lower, highest.where(lower > highest, lower))
        return torch.stack(self.columns, 1)

    def _set_column(self, index: int, values: Tensor) -> None:
        column = self.table.columns[index]
        if column.decimals is not None and not column.is_categorical:
            scale = values.new_tensor(10.0**column.decimals)
            values = (values * scale / column.step).round() * column.step / scale + 0.0  # never -0
        if self.known is not None:
            values = values.where(self.known[:, index].isnan(), self.known[:, index])
        self.columns[index] = values

    def _clamp(self, index: int, values: Tensor) -> Tensor:
        low, high = self.bounds[index, 0], self.bounds[index, 1]
        return low.where(values < low, high.where(values > high, values))

    def _predict(self, relation: Relation) -> Tensor:
        prediction = self.generated[relation.target]
        for source, weight in zip(relation.sources, relation.weights, strict=True):
            prediction = prediction + prediction.new_tensor(weight) * self.columns[source]
        return prediction

    def _solve_sources(self, relation: Relation) -> None:
        """Move each source in turn, the coarsest first, towards the value that satisfies `relation`."""
        columns = self.table.columns
        terms = zip(relation.sources, relation.weights, strict=True)
        tolerance = 0.6 * columns[relation.target].resolution
        coarsest_first = sorted(terms, key=lambda term: -abs(term[1]) * columns[term[0]].resolution)
        # If the finer sources reach their bounds, the coarsest moves a whole step, like a carry.
        for position, (source, weight) in enumerate(coarsest_first * min(len(coarsest_first), 2)):
            error = self.columns[relation.target] - self._predict(relation)
            shift = error / error.new_tensor(weight)
            if position == len(coarsest_first):
                shift = shift + 0.49 * columns[source].resolution * shift.sign()
            solved = self._clamp(source, self.columns[source] + shift)
            self._set_column(source, solved.where(error.abs() > tolerance, self.columns[source]))
