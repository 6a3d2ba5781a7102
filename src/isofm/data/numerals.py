"""Numbers in text cells: decimal marks, thousands separators and precision."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from isofm.data.columns import MAX_DECIMALS
from isofm.data.limits import LARGEST_EXACT_INTEGER
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_parameter

DecimalMark = Literal[".", ","]

SEPARATOR_BY_MARK: dict[DecimalMark, str] = {".": ",", ",": "."}
PATTERN_BY_MARK = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{separator}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, separator in SEPARATOR_BY_MARK.items()
}
NUMBER_PATTERN = "|".join(PATTERN_BY_MARK.values())
MIN_VALUES_FOR_STEP = 12  # fewer share a divisor by chance


def match_pattern(cells: Any, pattern: str) -> Array:
    """A boolean mask of the strings `cells` that contain the regular expression `pattern`."""
    mask: Array = pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def find_valid_marks(cells: Any) -> list[DecimalMark]:
    """The decimal marks with which every one of the strings `cells` is a number."""
    has_point, has_comma = match_pattern(cells, r"\."), match_pattern(cells, ",")
    if has_point.any() and has_comma.any() and not (has_point & has_comma).any():
        return []  # 1,5 beside 1.234
    return [mark for mark, pattern in PATTERN_BY_MARK.items() if match_pattern(cells, pattern).all()]


def infer_table_mark(text_columns: Iterable[Any], *, expects_point: bool) -> DecimalMark | None:
    """The decimal mark on which the unambiguous numeric columns agree. Without any, the expected one."""
    marks = {marks[0] for marks in map(find_valid_marks, text_columns) if len(marks) == 1}
    return marks.pop() if len(marks) == 1 else "." if expects_point and not marks else None


def select_mark(name: str, cells: Any, table_mark: DecimalMark | None, requested: str | None) -> DecimalMark:
    """The decimal mark of column `name`, whose distinct `cells` are numbers. `requested` is its type."""
    marks = find_valid_marks(cells)
    separated = cells.filter(match_pattern(cells, "[.,]"))
    if len(marks) == 1 or not len(separated):
        return marks[0]
    example = separated[0].as_py()
    if marks:
        separator, other = marks if "." in example else marks[::-1]
        if requested in ("integer", "continuous"):
            return other if requested == "integer" else separator
        # A format that drops the zeros of 950.000 would also drop those of 1.250.
        is_like_thousands = len(separated) < len(cells) and match_pattern(separated, "0$").any()
        if table_mark == "," or (table_mark == separator and not is_like_thousands):
            return table_mark
    types = (format_parameter("column_types", [f"{name}={kind}"]) for kind in ("continuous", "integer"))
    raise IsofmError(
        f"The separator in column {name!r} ({example!r}) may mark decimals or thousands. "
        + ("Set {} for decimals or {} for thousands, or save" if marks else "Save").format(*types)
        + " the file with decimal points and no thousands separators."
    )


def normalize_numbers(cells: Any, mark: DecimalMark) -> Any:
    """The strings `cells` with a decimal point and no thousands separators."""
    return pc.replace_substring(pc.replace_substring(cells, "," if mark == "." else ".", ""), ",", ".")


def count_text_decimals(cells: Any) -> int | None:
    """The number of decimals in all the normalized strings `cells`, or None if it varies or is 0."""
    if not len(cells) or not match_pattern(cells, r"\.\d{1,30}$").all():
        return None
    counts = pc.unique(pc.subtract(pc.binary_length(cells), pc.find_substring(cells, ".")))
    return counts[0].as_py() - 1 if len(counts) == 1 else None


def infer_precision(values: Array) -> dict[str, Any]:
    """`Column.decimals` and `Column.step` for the distinct finite `values`, in their own float dtype."""
    exact = values.astype(np.float64)
    for decimals in range(MAX_DECIMALS + 1):
        if np.abs(exact).max(initial=0) >= LARGEST_EXACT_INTEGER / 10**decimals:
            break
        multiples = np.round(exact * 10**decimals)
        if ((multiples / 10**decimals).astype(values.dtype) == values).all():
            step = int(np.gcd.reduce(multiples.astype(np.int64))) if len(values) >= MIN_VALUES_FOR_STEP else 1
            return {"decimals": decimals, "step": step}
    return {}


def format_numbers(values: Array, text_decimals: int | None, is_integer: bool) -> Any:
    """The finite `values` as Arrow strings."""
    if text_decimals is not None:
        return pa.array([f"{value:.{text_decimals}f}" for value in values.tolist()], pa.string())
    return pa.array(values.astype(np.int64) if is_integer else values).cast(pa.string())
