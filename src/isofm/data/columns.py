"""The description of a table's columns: their types, text formats, modes and relations."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

ColumnType = Literal["continuous", "integer", "category", "boolean", "datetime"]
FrameLibrary = Literal["pandas", "polars", "pyarrow"]

MAX_DECIMALS = 12
MAX_QUANTILES = 2**17
MAX_DESCRIBED_COLUMNS = 100


class _Description(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Column(_Description):
    """How cells map to float64 values, in which NaN is a missing cell.

    The value of a category or a boolean is its index in `categories`. That of a datetime is Unix seconds.
    """

    name: str
    type: ColumnType
    categories: tuple[str, ...] = ()
    decimals: int | None = Field(default=None, ge=0, le=MAX_DECIMALS)
    step: PositiveInt = 1
    """Every value is a multiple of `step` / 10 ** `decimals`, unless `decimals` is None."""
    text_decimals: int | None = Field(default=None, ge=0, le=30)
    """The number of decimals in the text of every cell, if it is constant."""
    date_format: str | None = None
    """As for `strftime`, in which %-d is a day without zero padding."""
    missing_text: str | None = None
    """The most common spelling of a missing cell. None is a null, or an empty CSV cell."""

    @property
    def is_categorical(self) -> bool:
        return self.type in ("category", "boolean")

    @property
    def resolution(self) -> float:
        return 0.0 if self.decimals is None else self.step / 10.0**self.decimals


class Modes(_Description):
    """A partition of one column's values. The modes are the point masses, then the intervals, then missing.

    A value is modelled as its mode and, if that is an interval, its rank within the mode.
    """

    masses: tuple[float, ...] = ()
    intervals: tuple[float, ...] = ()
    """The lowest value of each interval, in ascending order."""
    has_missing: bool = False
    quantile_count: int = Field(default=1, ge=1, le=MAX_QUANTILES)
    is_discrete: bool = False
    """Whether intervals generate only values that were seen."""
    parent: NonNegativeInt | None = None
    """The index of a column whose mode determines this one's."""
    mode_by_parent: tuple[NonNegativeInt, ...] = ()

    @property
    def count(self) -> int:
        return len(self.masses) + len(self.intervals) + self.has_missing


class Relation(_Description):
    """Column `target` is modelled as its residual from the sum of `weights` times the columns `sources`."""

    target: NonNegativeInt
    sources: tuple[NonNegativeInt, ...]
    weights: tuple[float, ...]
    intercept: float | None = None
    """The residual, if the relation is exact."""


class Ordering(_Description):
    """Column `upper` is at least column `lower` plus `gap`."""

    lower: NonNegativeInt
    upper: NonNegativeInt
    gap: float = 0.0


class TableSchema(_Description):
    """The generated columns, in the order of an example's values, and the table's source format."""

    columns: tuple[Column, ...]
    modes: tuple[Modes, ...]
    relations: tuple[Relation, ...] = ()
    """A relation's sources are not the targets of later relations."""
    orderings: tuple[Ordering, ...] = ()
    conditions: tuple[Column, ...] = ()
    """The columns that form the condition vector."""
    frame_library: FrameLibrary | None = None
    """The library of the data frames from which the table was read; None for a file."""
    arrow_schema: str | None = None
    """The dtypes of a data frame or Parquet file, as base64 Arrow IPC. None for a CSV."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        indices = [modes.parent for modes in self.modes if modes.parent is not None]
        indices += [index for relation in self.relations for index in (relation.target, *relation.sources)]
        indices += [index for ordering in self.orderings for index in (ordering.lower, ordering.upper)]
        if len(self.modes) != len(self.columns) or max(indices, default=0) >= len(self.columns):
            raise ValueError("the modes, relations and orderings do not match the columns")
        if any(len(relation.sources) != len(relation.weights) for relation in self.relations):
            raise ValueError("a relation needs one weight for each source")
        for modes in self.modes:
            parent = None if modes.parent is None else self.modes[modes.parent]
            if parent and (parent.parent is not None or parent.count != len(modes.mode_by_parent)):
                raise ValueError("a column's modes do not match its parent's")
            if max(modes.mode_by_parent, default=0) >= modes.count:
                raise ValueError("a column has too few modes")
        return self

    @property
    def is_numeric(self) -> bool:
        return all(column.type in ("continuous", "integer") for column in self.columns)

    def describe_columns(self) -> str:
        """A line for each column, with what was inferred about it."""
        names = [repr(column.name[:60]) for column in self.columns]
        lines = []
        for index, (column, modes) in enumerate(zip(self.columns, self.modes, strict=True)):
            relations = [relation for relation in self.relations if relation.target == index]
            facts = {
                column.type: True,
                f"{len(column.categories):,} values": column.type == "category",
                f"format {column.date_format!r}": column.date_format is not None,
                f"{column.decimals} decimals": column.type == "continuous" and column.decimals is not None,
                f"{len(modes.masses)} point mass(es)": bool(
                    modes.masses and not (column.is_categorical or relations)
                ),
                "missing cells": modes.has_missing,
                f"determined by {names[modes.parent or 0]}": modes.parent is not None and not modes.intervals,
            }
            for relation in relations:
                sources = ", ".join(names[source] for source in relation.sources)
                facts[f"linear in {sources}"] = relation.intercept is not None
            facts |= {
                f"at least {names[order.lower]}": True for order in self.orderings if order.upper == index
            }
            lines.append(f"  {names[index]}: {', '.join(fact for fact, holds in facts.items() if holds)}")
        hidden_count = len(lines) - MAX_DESCRIBED_COLUMNS
        return "\n".join(
            lines[:MAX_DESCRIBED_COLUMNS] + [f"  and {hidden_count:,} more"] * (hidden_count > 0)
        )
