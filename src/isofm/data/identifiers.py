"""The detection of columns whose values identify a row or a person, and so must not be generated."""

import re

import numpy as np
import pyarrow as pa

from isofm.data.cells import Cells
from isofm.data.numerals import match_pattern

IDENTIFIER_NAME = re.compile(
    r"(^|_)(id|uuid|guid|e_?mail|phone|telephone|ssn|iban|passport|address|surname|"
    r"(first|last|full|user|customer|patient)_?name|(account|card|serial)_?(no|number))$|^(name|index)$"
)
POSTAL_CODE_NAME = re.compile("zip|post(al)?_?code")
TIME_NAME = re.compile("year|time|date|epoch|_at$")
CONTACT_PATTERN = r"^\S+@\S+\.\pL+$|^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
SENTENCE_PATTERN = r"(\S+\s+){7}\S"
MAX_CATEGORY_COUNT = 20  # up to this many distinct values, a column's name is no evidence
MIN_ROW_COUNT = 8
MAX_SINGLETON_FRACTION = 0.3


def is_identifier(cells: Cells, column_type: str) -> bool:
    """Whether a column of the inferred `column_type` holds identifiers or free text."""
    distinct_count, row_count = len(cells.counts), int(cells.counts.sum())
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", cells.name).lower()
    has_many_values = distinct_count > MAX_CATEGORY_COUNT
    is_unique = distinct_count == row_count >= MIN_ROW_COUNT
    has_identifier_name = bool(IDENTIFIER_NAME.search(name)) and (has_many_values or is_unique)
    if column_type == "category":
        if has_identifier_name or (
            distinct_count and match_pattern(cells.text, CONTACT_PATTERN).mean() > 0.5
        ):
            return True
        if has_many_values and match_pattern(cells.text, SENTENCE_PATTERN).mean() > 0.5:
            return True
        has_many_singletons = (cells.counts == 1).sum() > max(
            MAX_SINGLETON_FRACTION * row_count, MIN_ROW_COUNT
        )
        return bool(is_unique or has_many_singletons) and not POSTAL_CODE_NAME.search(name)
    if column_type != "number" or not (has_identifier_name or (is_unique and has_many_values)):
        return False
    if has_identifier_name:
        return not match_pattern(cells.text, r"^[+-]?\d*[.,]\d*[1-9]\d*$").any()
    if TIME_NAME.search(name) or not match_pattern(cells.text, r"^\d+$").all():
        return False
    values = cells.text.cast(pa.float64()).to_numpy()
    is_counter = np.ptp(values) < 1.5 * row_count
    has_fixed_width = values.min() >= 1e8 and np.ptp(np.floor(np.log10(values))) == 0
    return bool(is_counter or has_fixed_width)
