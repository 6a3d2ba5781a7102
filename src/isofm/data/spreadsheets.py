"""CSV reading with dialect and header detection, and CSV writing with formula escaping."""

import csv
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from isofm.data.numerals import NUMBER_PATTERN, match_pattern
from isofm.data.selection import Selection
from isofm.data.tables import DELIMITER_KEY, read_table
from isofm.utils.errors import IsofmError, format_names, format_parameter, log

DELIMITERS = "\t;,|"  # in order of preference: between semicolons, a comma is a decimal mark
SAMPLE_LINE_COUNT = 50
BATCH_CELLS = 1 << 18
# Text that a spreadsheet evaluates. Leading apostrophes match too, so that escaping is reversible.
FORMULA_PATTERN = r"'*[=+\-@\t\r](?s:.)"

Row = tuple[int, list[str]]  # a line number, and its cells


def read_csv(path: Path, selection: Selection) -> dict[str, Any]:
    with open_csv(path, selection) as (header, batches):
        return read_table(header, batches, selection)


@contextmanager
def open_csv(path: Path, selection: Selection | None) -> Iterator[tuple[list[str], Iterator[Any]]]:
    """Yield the header, and an iterator of Arrow record batches of strings.

    Without a `selection`, rows of empty cells and unnamed columns are kept.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = (unicodedata.normalize("NFC", line) for line in file)  # é has two Unicode forms
            delimiter = _detect_delimiter(file)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            rows = (
                (reader.line_num, cells)
                for cells in reader
                if any(map(str.strip, cells)) or (selection is None and len(cells) > 1)
            )
            header, data_rows = _find_header(list(islice(rows, SAMPLE_LINE_COUNT)), selection)
            schema = pa.schema([(name, pa.string()) for name in header], {DELIMITER_KEY: delimiter})
            yield header, _iter_record_batches(chain(data_rows, rows), schema)
    except UnicodeDecodeError as error:
        raise IsofmError(f'{str(path)!r} is not UTF-8 text. Save it again as "CSV UTF-8".') from error
    except csv.Error as error:
        raise IsofmError(f"Line {reader.line_num} is not valid CSV ({error}). Check its quotes.") from error


def write_csv(tables: Iterable[Any], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, table in enumerate(tables):
            if index == 0:
                writer.writerow(_escape_formulas(pa.array(table.column_names)).to_pylist())
            columns = (_escape_formulas(_convert_to_text(column)) for column in table.columns)
            writer.writerows(zip(*(column.to_numpy(zero_copy_only=False) for column in columns), strict=True))


def _detect_delimiter(file: IO[str]) -> str:
    lines = [line.rstrip("\r\n") for line in islice(file, SAMPLE_LINE_COUNT) if line.strip()]
    file.seek(0)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    try:  # only the later lines, since title rows would skew the detection
        return sniffer.sniff("\n".join(lines[len(lines) // 2 :]), DELIMITERS).delimiter
    except csv.Error:  # one column
        return ","


def _find_header(rows: list[Row], selection: Selection | None) -> tuple[list[str], list[Row]]:
    """Return the header, which is the first row with the most common cell count, and the rows below it."""
    if len(rows) < 2:
        raise IsofmError("The table needs a header and at least one row below it.")
    column_count = statistics.mode(len(cells) for _, cells in reversed(rows))
    # Spreadsheets pad a title with empty cells.
    header_index = next(
        (i for i, (_, row) in enumerate(rows) if len(row) == column_count and "".join(row[1:]).strip()), 0
    )
    (line, cells), data_rows = rows[header_index], rows[header_index + 1 :]

    # A first row of data would have numbers where the second has.
    numeric_headers = [
        header_cell
        for header_cell, cell in zip(cells, (data_rows or rows)[0][1], strict=False)
        if _is_number(cell)
    ]
    has_pandas_default_names = (
        header_index == 0
        and len(numeric_headers) > 1
        and numeric_headers == [*map(str, range(len(numeric_headers)))]
    )
    if 2 * sum(map(_is_number, numeric_headers)) > len(numeric_headers) and not has_pandas_default_names:
        raise IsofmError(
            f"Line {line} is the first with {column_count} cells, "
            f"but it contains numbers ({format_names(cells, 3)}). "
            "Add a header above it with a name, not a number, for each column."
        )
    if header_index:
        log.warning(f"Using line {line} as the header, and skipping the lines above it as a title.")

    names = _unescape_formulas(pa.array(map(str.strip, cells))).to_pylist()
    header = [name or f"column{i}" for i, name in enumerate(names, 1)]
    if not cells[-1].strip() and not any(row[-1].strip() for _, row in data_rows):  # trailing delimiters
        del header[-1]
    for name, cell in zip(header, cells, strict=False):
        if selection and not cell.strip() and name not in (*selection.skip_columns, selection.label_column):
            raise IsofmError(
                f"A column has no name on line {line}. Name it or, if it is a row index, "
                f"set {format_parameter('skip_columns', name)}."
            )
    return header, data_rows


def _iter_record_batches(rows: Iterator[Row], schema: Any) -> Iterator[Any]:
    column_count = len(schema)
    while batch := list(islice(rows, max(1, BATCH_CELLS // column_count))):
        for line, cells in batch:
            if len(cells) < column_count or "".join(cells[column_count:]).strip():
                raise IsofmError(
                    f"Line {line:,} has {len(cells)} cell(s), but the header has {column_count}. "
                    "Fix or remove that line, and quote any text that contains the delimiter."
                )
        columns = zip(*(cells[:column_count] for _, cells in batch), strict=True)
        yield pa.record_batch([_unescape_formulas(pa.array(column)) for column in columns], schema=schema)


def _is_number(cell: str) -> bool:
    return re.match(NUMBER_PATTERN, cell.strip()) is not None


def _convert_to_text(column: Any) -> Any:
    column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        return _convert_to_text(pa.chunked_array([column.dictionary])).take(column.indices)
    return column.cast(pa.string())


def _escape_formulas(cells: Any) -> Any:
    """Prefix an apostrophe where a spreadsheet would evaluate a cell instead of displaying it."""
    is_formula = match_pattern(cells, f"^{FORMULA_PATTERN}")
    if not is_formula.any():
        return cells
    is_formula = is_formula & ~match_pattern(cells, NUMBER_PATTERN)
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)


def _unescape_formulas(cells: Any) -> Any:
    return pc.replace_substring_regex(cells, f"^'({FORMULA_PATTERN})", r"\1")
