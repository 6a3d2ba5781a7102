"""Dates and times in text cells, and their Unix seconds."""

import re
import warnings
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from isofm.data.numerals import match_pattern
from isofm.data.storage import Array
from isofm.utils.errors import IsofmError, format_parameter

DATE_PATTERN = r"\d[-/.:]\d|^\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2}|^[A-Za-z]{3,9}[- ]\d.*\d\d$"
COMPACT_DATE_PATTERN = r"^(18|19|20|21)\d\d[01]\d[0-3]\d(\d{6})?$"
OFFSET_PATTERN = r"(Z|[+-]\d\d:?\d\d)$"
# pandas infers neither two-digit years nor times without a date.
EXTRA_FORMATS = (
    *(f"%{a}{mark}%{b}{mark}%y{time}" for a, b in ("dm", "md") for mark in "/.-" for time in ("", " %H:%M")),
    *("%d-%b-%y", "%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p"),
)  # fmt: skip
SAMPLE_COUNT = 200
MICROSECONDS = 1e6


def infer_date_format(name: str, cells: Any) -> str | None:
    """The format of most of the distinct strings `cells`, or None if they are not dates."""
    is_compact = match_pattern(cells, COMPACT_DATE_PATTERN).all()
    if not len(cells) or not (is_compact or match_pattern(cells, DATE_PATTERN).mean() > 0.5):
        return None
    sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), SAMPLE_COUNT), dtype=int))
    with warnings.catch_warnings(action="ignore"):  # that `dayfirst` does not suit a cell
        guesses = [
            guess_datetime_format(cell, dayfirst=dayfirst)
            for cell in sample[:: SAMPLE_COUNT // 8].to_pylist()
            for dayfirst in (False, True)
        ]
    # Without a year, 10-19 is a range. No locale puts the day directly after a leading year.
    formats = [guess for guess in dict.fromkeys(guesses) if guess and re.search("%Y(?!.?%d)", guess)]
    formats = [
        candidate
        for candidate in (*formats, *EXTRA_FORMATS)
        if np.isfinite(parse_dates(sample, candidate)).mean() > 0.5
    ]
    rates = [np.isfinite(parse_dates(cells, candidate)).mean() for candidate in formats]
    if not formats or (is_compact and max(rates) < 1):
        return None
    best, *others = [candidate for candidate, rate in zip(formats, rates, strict=True) if rate == max(rates)]
    for other in others:
        if not np.array_equal(parse_dates(cells, best), parse_dates(cells, other), equal_nan=True):
            first, second = (format_parameter("column_types", [f"{name}={form}"]) for form in (best, other))
            raise IsofmError(
                f"The dates in column {name!r}, such as {cells[0].as_py()!r}, may start with the day or "
                f"with the month. Set {first} or {second}."
            )
    return _match_spelling(sample, best)


def parse_dates(cells: Any, date_format: str) -> Array:
    """Strings -> Unix seconds, or NaN where a cell does not have `date_format`."""
    date_format = re.sub(OFFSET_PATTERN, "%z", date_format.replace("%-", "%"))
    try:
        times = pd.to_datetime(cells.to_pandas(), format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise IsofmError(f"{date_format!r} is not a valid date format: {error}") from error
    return convert_to_seconds(pa.array(times))


def format_dates(seconds: Array, date_format: str, decimals: int | None = None) -> Any:
    """Finite Unix seconds -> strings. `decimals` is the number of digits of %f."""
    # Windows has no %-d, so markers show the zeros and digits to remove.
    marked = date_format.replace("%-", "\x01%").replace("%f", "%f\x02")
    times = pd.to_datetime(convert_to_timestamps(seconds).to_numpy(), utc=True)
    if offset := re.search(OFFSET_PATTERN, date_format):
        times = times.tz_convert(datetime.strptime(offset[0], "%z").tzinfo)
    text = times.strftime(marked)
    return pa.array(
        text.str.replace(rf"\x010?|\d{{{6 - min(decimals or 6, 6)}}}\x02", "", regex=True), pa.string()
    )


def convert_to_seconds(column: Any) -> Array:
    """Arrow timestamps, dates, times or durations -> seconds, with NaN for null."""
    ticks = column.cast(_get_microsecond_type(column.type), safe=False).cast(pa.int64())
    seconds: Array = ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / MICROSECONDS
    return seconds


def convert_to_timestamps(seconds: Array, arrow_type: Any = None) -> Any:
    """The inverse of `convert_to_seconds`, by default to timestamps."""
    arrow_type = arrow_type or pa.timestamp("us")
    ticks = pa.array(np.round(np.nan_to_num(seconds) * MICROSECONDS).astype(np.int64), mask=np.isnan(seconds))
    return ticks.cast(_get_microsecond_type(arrow_type)).cast(arrow_type, safe=False)


def _get_microsecond_type(arrow_type: Any) -> Any:
    if pa.types.is_time(arrow_type):
        return pa.time64("us")
    if pa.types.is_duration(arrow_type):
        return pa.duration("us")
    return pa.timestamp("us", arrow_type.tz if pa.types.is_timestamp(arrow_type) else None)


def _match_spelling(cells: Any, date_format: str) -> str:
    """`date_format` with the zero padding of `cells`, and with their UTC offset if it is constant."""
    texts = cells.to_pylist()
    offsets = {match[0] if (match := re.search(OFFSET_PATTERN, text)) else "%z" for text in texts}
    if len(offsets) == 1:
        date_format = date_format.replace("%z", offsets.pop())
    seconds = np.nan_to_num(parse_dates(cells, date_format))

    def count_matches(candidate: str) -> int:
        return sum(a == b for a, b in zip(format_dates(seconds, candidate).to_pylist(), texts, strict=True))

    unpadded = (re.sub(f"%([{fields}])", r"%-\1", date_format) for fields in ("d", "dm", "HI", "dmHI"))
    return max(dict.fromkeys([date_format, *unpadded]), key=count_matches)
