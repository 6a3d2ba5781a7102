"""The options that select and interpret a table's columns and rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from isofm.data.columns import ColumnType
from isofm.data.schema import Schema
from isofm.utils.errors import IsofmError, format_parameter, suggest_name


@dataclass(frozen=True)
class Selection:
    """The table options of `read`, under the same names."""

    label_column: str | None = None
    unconditional: bool = False
    skip_columns: Sequence[str] = ()
    skip_incomplete: bool = False
    condition_columns: Sequence[str] = ()
    column_types: Mapping[str, str] = field(default_factory=dict)
    like: Schema | None = None
    is_numeric: bool = False
    """Whether to read the table as an array of finite numbers, without column types."""
    may_lack_labels: bool = False
    """Whether to read examples without labels if all are missing, as in a competition's test split."""
    is_format_1: bool = False
    """Whether to accept, as that release did, labels such as NA, ambiguous points and inexact integers."""

    def select_columns(self, header: Sequence[str]) -> list[str]:
        """Check the options that name columns against `header`, and return those not skipped."""
        roles = {
            "label_column": () if self.label_column is None else (self.label_column,),
            "skip_columns": self.skip_columns,
            "condition_columns": self.condition_columns,
        }
        for parameter, names in (roles | {"column_types": list(self.column_types)}).items():
            for name in names:
                if name not in header:
                    raise IsofmError(
                        f"{format_parameter(parameter)}: there is no column {name!r}. "
                        f"{suggest_name(name, header)}"
                    )
                first = next((role for role in roles if name in roles[role]), parameter)
                if parameter in roles and first != parameter:
                    raise IsofmError(
                        f"{name!r} is in both {format_parameter(first)} "
                        f"and {format_parameter(parameter)}. Choose one."
                    )
        return [name for name in header if name not in self.skip_columns]


def parse_column_types(column_types: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Types by column name, from a mapping or from "NAME=TYPE" strings. A date format is a type too."""
    if isinstance(column_types, Mapping):
        column_types = [f"{name}={column_type}" for name, column_type in column_types.items()]
    parsed = {}
    for entry in [column_types] if isinstance(column_types, str) else column_types:
        name, _, column_type = entry.rpartition("=")
        if not name or not (column_type in get_args(ColumnType) or "%" in column_type):
            raise IsofmError(
                f"{format_parameter('column_types')} takes NAME=TYPE, where TYPE is "
                f"{', '.join(get_args(ColumnType))} or a date format such as %d/%m/%Y; got {entry!r}."
            )
        parsed[name] = column_type
    return parsed
