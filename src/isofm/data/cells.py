"""One Arrow column to float64 values: missing cells, type inference and parsing."""

import re
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from isofm.data import dates, numerals
from isofm.data.columns import Column
from isofm.data.limits import LARGEST_EXACT_INTEGER
from isofm.data.numerals import DecimalMark, match_pattern
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_parameter

MISSING_PATTERN = r"(?i)^(|na|n/a|#n/a|<na>|nan|nat|null|\?)$"
MISSING_NUMBER_PATTERN = r"(?i)^(none|-|\.)$"  # among words, these are values
INFINITY_PATTERN = r"(?i)^[+-]?inf(inity)?$"
ZERO_PADDED_PATTERN = r"^0\d+$"
QUANTITY_PATTERN = (
    r"^[(+-]*[$€£¥] ?[+-]?[\d.,]+\)?$|^[+-]?\d[\d.,' \x{a0}\x{202f}]*([%$€£¥°]| \pL{1,4}| \d{3}[.,]?\d*)$"
)
TOTAL_PATTERN = r"(?i)((grand )?totals?|sum):?"
BOOLEAN_WORDS = ({"true", "false"}, {"yes", "no"}, {"t", "f"}, {"y", "n"})
MAX_MIXED_CATEGORIES = 20  # as in 1, 2, 3+


class Cells:
    """A column as its `distinct` present values, each row's index into them (-1 if missing), and `counts`."""

    def __init__(self, name: str, column: Any, *, is_format_1: bool = False) -> None:
        self.name, self.is_format_1 = name, is_format_1
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        declared = None
        if pa.types.is_dictionary(column.type):
            declared, column = _normalize_type(name, column.dictionary), column
            column = declared.take(column.indices)
        self.declared_categories: list[str] | None = None if declared is None else _to_strings(declared)
        encoded = _normalize_type(name, column).dictionary_encode()
        self.is_text = pa.types.is_string(encoded.dictionary.type)
        # Index -1, which is null, selects the last element.
        indices = encoded.indices.fill_null(-1).to_numpy()
        counts = np.bincount(indices[indices >= 0], minlength=len(encoded.dictionary))
        is_missing = self._find_missing(encoded.dictionary)
        self.missing_text: str | None = None
        if self.is_text and counts[is_missing].max(initial=0) > (indices < 0).sum():
            self.missing_text = encoded.dictionary[int((counts * is_missing).argmax())].as_py()
        self.distinct, self.counts = encoded.dictionary.filter(~is_missing), counts[~is_missing]
        self.indices: Array = np.append(np.where(is_missing, -1, np.cumsum(~is_missing) - 1), -1)[indices]

    @cached_property
    def text(self) -> Any:
        """`distinct` as strings."""
        return self.distinct.cast(pa.string())

    @cached_property
    def is_number(self) -> Array:
        if not self.is_text:
            return np.full(len(self.distinct), _is_numeric(self.distinct.type))
        return match_pattern(self.text, numerals.NUMBER_PATTERN) | match_pattern(self.text, INFINITY_PATTERN)

    def check_total_row(self) -> None:
        """Reject a spreadsheet's last row of sums, which would be learned as an example."""
        last = self.indices[-1]
        is_unique_text = self.is_text and last >= 0 and self.counts[last] == 1
        if is_unique_text and re.fullmatch(TOTAL_PATTERN, text := self.text[last].as_py()):
            raise IsofmError(
                f"The last row has {text!r} in column {self.name!r}, so it seems to hold sums. Remove it or, "
                f"if it is data, set {format_parameter('column_types', [f'{self.name}=category'])}."
            )

    def infer_type(self) -> str:
        """A column type, in which "number" is an integer or continuous; or else a date format."""
        arrow_type = self.distinct.type
        if self.declared_categories is not None:
            return "category"
        if pa.types.is_boolean(arrow_type):
            return "boolean"
        if pa.types.is_temporal(arrow_type):
            return "datetime"
        may_be_date = self.is_text or pa.types.is_integer(arrow_type)
        if self.is_number.all():
            if may_be_date and match_pattern(self.text, dates.COMPACT_DATE_PATTERN).all():
                return dates.infer_date_format(self.name, self.text) or "number"
            is_code = self.is_text and match_pattern(self.text, ZERO_PADDED_PATTERN).any()
            return "category" if is_code or self._has_inexact_integers() else "number"
        if len(self.distinct) == 2 and set(pc.utf8_lower(self.text).to_pylist()) in BOOLEAN_WORDS:
            return "boolean"
        if self.counts[self.is_number].sum() <= self.counts.sum() / 2:
            if date_format := dates.infer_date_format(self.name, self.text):
                return date_format
            if not match_pattern(self.text, QUANTITY_PATTERN).mean() > 0.5:
                return "category"
        if match_pattern(self.text, ZERO_PADDED_PATTERN).any():
            return "category"
        is_small = len(self.distinct) <= min(MAX_MIXED_CATEGORIES, self.counts.sum() / 2)
        return "category" if is_small else "number"  # parsing names the first cell that is not a number

    def parse(self, column_type: str, table_mark: DecimalMark | None) -> tuple[Column, Array]:
        """The column's description and its (N,) values, for a `column_type` as from `infer_type`."""
        if column_type in ("category", "boolean"):
            categories = self.declared_categories or self._sort_text()
            column = Column.model_validate({"name": self.name, "type": column_type, "categories": categories})
            column, values = self.parse_like(column, table_mark)
            return column.model_copy(update={"missing_text": self.missing_text, "decimals": 0}), values
        if column_type == "datetime" or "%" in column_type:
            values, fields = self._parse_dates(None if column_type == "datetime" else column_type)
        else:
            values, fields = self._parse_numbers(table_mark, column_type)
        precision = numerals.infer_precision(values[np.isfinite(values)])
        if "type" not in fields:
            is_integer = precision.get("decimals") == 0
            if column_type == "integer" and not is_integer:
                self._reject(values != values.round(), "an integer")
            fields["type"] = "integer" if is_integer and column_type != "continuous" else "continuous"
            precision = {} if is_integer and column_type == "continuous" else precision
        column = Column(name=self.name, missing_text=self.missing_text, **fields, **precision)
        return column, self._expand(values)

    def parse_like(self, column: Column, table_mark: DecimalMark | None) -> tuple[Column, Array]:
        """Parse the cells as those of `column`, which is returned with any new categories appended."""
        if column.type == "datetime":
            return column, self._expand(self._parse_dates(column.date_format)[0])
        if not column.is_categorical:
            return column, self._expand(self._parse_numbers(table_mark, column.type)[0])
        codes = {category: code for code, category in enumerate(column.categories)}
        aliases = {_canonicalize(category): code for category, code in codes.items()}
        values = [
            codes[text] if text in codes else aliases.get(self._get_alias(text, column))
            for text in self.text.to_pylist()
        ]
        for index, text in enumerate(self.text.to_pylist()):
            if values[index] is None:
                values[index] = codes.setdefault(text, len(codes))
        return column.model_copy(update={"categories": tuple(codes)}), self._expand(np.array(values, float))

    def _get_alias(self, text: str, column: Column) -> str:
        """A typed source has lost the spelling of its cells: 501 is "00501", and true is "TRUE"."""
        return _canonicalize(text) if column.type == "boolean" or not self.is_text else ""

    def _expand(self, distinct_values: Array) -> Array:
        return np.append(distinct_values.astype(np.float64), np.nan)[self.indices]  # type: ignore[no-any-return]

    def _find_missing(self, distinct: Any) -> Array:
        if not self.is_text:
            is_null: Array = distinct.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
            return is_null
        is_missing = match_pattern(distinct, MISSING_PATTERN)
        is_placeholder = match_pattern(distinct, MISSING_NUMBER_PATTERN)
        others = distinct.filter(~is_missing & ~is_placeholder)
        if len(others) and match_pattern(others, "^[A-Z]{2}$").all():  # NA is Namibia, or North America
            return is_missing & ~match_pattern(distinct, "^NA$")
        if len(others) and match_pattern(others, numerals.NUMBER_PATTERN).all():
            return is_missing | is_placeholder
        return is_missing

    def _sort_text(self) -> list[str]:
        texts = sorted(self.text.to_pylist())
        return sorted(texts, key=lambda text: len(text.lstrip("0"))) if self.is_number.all() else texts

    def _has_inexact_integers(self) -> bool:
        if pa.types.is_floating(self.distinct.type):
            return False
        digits = self.text.filter(match_pattern(self.text, r"^[+-]?\d{16,}$"))
        return any(abs(int(text)) > LARGEST_EXACT_INTEGER for text in digits.to_pylist())

    def _parse_numbers(
        self, table_mark: DecimalMark | None, column_type: str
    ) -> tuple[Array, dict[str, Any]]:
        if not self.is_number.all():
            self._reject(~self.is_number, "a number like -1234.5")
        if self._has_inexact_integers() and not self.is_format_1:
            self._reject(match_pattern(self.text, r"\d{16}"), "an integer of at most 2^53, which is exact")
        if not self.is_text:
            is_single = pa.types.is_float32(self.distinct.type)
            numbers = self.distinct if is_single else self.text.cast(pa.float64())
            return numbers.to_numpy(zero_copy_only=False), {}
        finite = self.text.filter(~match_pattern(self.text, INFINITY_PATTERN))
        column_type = "continuous" if self.is_format_1 else column_type
        cells = numerals.normalize_numbers(
            self.text, numerals.select_mark(self.name, finite, table_mark, column_type)
        )
        return cells.cast(pa.float64()).to_numpy(), {"text_decimals": numerals.count_text_decimals(cells)}

    def _parse_dates(self, date_format: str | None) -> tuple[Array, dict[str, Any]]:
        if pa.types.is_temporal(self.distinct.type) or not len(self.distinct):
            seconds = dates.convert_to_seconds(self.distinct) if len(self.distinct) else np.empty(0)
            return seconds, {"type": "datetime", "date_format": date_format}
        date_format = date_format or dates.infer_date_format(self.name, self.text) or "%Y-%m-%d"
        seconds = dates.parse_dates(self.text, date_format)
        if np.isnan(seconds).any():
            self._reject(np.isnan(seconds), f"a date in the format {date_format}")
        return seconds, {"type": "datetime", "date_format": date_format}

    def _reject(self, is_invalid: Array, expected: str) -> NoReturn:
        row = int(np.append(is_invalid, False)[self.indices].argmax())
        raise IsofmError(
            f"Each cell of column {self.name!r} must be {expected}, but data row {row + 1:,} is "
            f"{self.text[self.indices[row]].as_py()[:40]!r}. Correct the cells, set "
            f"{format_parameter('column_types', [f'{self.name}=category'])}, or skip the column with "
            f"{format_parameter('skip_columns')}."
        )


def _is_numeric(arrow_type: Any) -> bool:
    return any(test(arrow_type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def _normalize_type(name: str, column: Any) -> Any:
    """`column` with trimmed strings for any kind of text, and otherwise a type that can be hashed."""
    arrow_type = column.type
    if pa.types.is_float16(arrow_type):
        return column.cast(pa.float32())
    if _is_numeric(arrow_type) or pa.types.is_boolean(arrow_type) or pa.types.is_temporal(arrow_type):
        return column
    if arrow_type not in (pa.null(), pa.string(), pa.large_string(), pa.string_view()):
        raise IsofmError(
            f"Column {name!r} has type {arrow_type}. Skip it with {format_parameter('skip_columns')}."
        )
    return pc.utf8_trim_whitespace(column.cast(pa.string()))


def _to_strings(values: Any) -> list[str]:
    return list(dict.fromkeys(values.drop_null().cast(pa.string()).to_pylist()))


def _canonicalize(text: str) -> str:
    return re.sub(r"^0+(?=\d)", "", text.lower())
