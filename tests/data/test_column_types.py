import datetime as dt
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isofm.data import read, write
from isofm.data.frames import concatenate_to_frame
from isofm.utils.errors import IsofmError


def write_column(path, cells, name="a", delimiter=","):
    rows = [f"{name}{delimiter}b", *(f"{cell}{delimiter}{index % 2}" for index, cell in enumerate(cells))]
    path.write_text("\n".join(rows) + "\n", "utf-8")
    return path


def to_seconds(*fields):
    return dt.datetime(*fields, tzinfo=dt.UTC).timestamp()


@pytest.mark.parametrize(
    ("cells", "column_type", "first_value"),
    [
        (["1.50", "2.25", "10.00"], "continuous", 1.5),
        (["3", "NA", "-7"], "integer", 3),
        (["?", "Private", "Gov"], "category", np.nan),
        (["NA", "EU", ""], "category", 1),
        (["None", "Mild", "Severe"], "category", 1),
        (["00501", "10001", "00501"], "category", 0),
        (["10-19", "11-15", "1-5"], "category", 1),
        (["3+", "1", "2"] * 2, "category", 2),
        (["TRUE", "FALSE", ""], "boolean", 1),
        (["9007199254740993", "9007199254740995"], "category", 0),
        (["20240229", "19991231"], "datetime", to_seconds(2024, 2, 29)),
        (["20240229", "20230229"], "integer", 20240229),
        (["2024-01-02", "", "2024-03-04"], "datetime", to_seconds(2024, 1, 2)),
        (["01/02/2024", "13/02/2024"], "datetime", to_seconds(2024, 2, 1)),
        (["1/2/2024", "12/13/2024"], "datetime", to_seconds(2024, 1, 2)),
        (["01.02.24", "31.12.23"], "datetime", to_seconds(2024, 2, 1)),
        (["05 Mar 2021", "06 May 2021"], "datetime", to_seconds(2021, 3, 5)),
        (
            ["2024-01-02T03:04:05.250Z", "2024-01-02T03:04:05.001Z"],
            "datetime",
            to_seconds(2024, 1, 2, 3, 4, 5, 250000),
        ),
        (
            ["2024-01-02 03:04:05+02:00", "2024-06-02 03:04:05+02:00"],
            "datetime",
            to_seconds(2024, 1, 2, 1, 4, 5),
        ),
        (["08:30", "17:05"], "datetime", to_seconds(1900, 1, 1, 8, 30)),
    ],
)
def test_csv_column_is_typed_and_written_back_as_it_was(tmp_path, cells, column_type, first_value):
    data = read(write_column(tmp_path / "in.csv", cells))
    assert data.schema.table.columns[0].type == column_type
    np.testing.assert_equal(data.examples[0, 0], first_value)
    write([data], len(data), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "in.csv").read_text()


@pytest.mark.parametrize(
    ("cells", "column_type", "expected"),
    [
        (["950", "1.250", "2.100"], "integer", [950, 1250, 2100]),
        (["950", "1.250", "2.100"], "continuous", [950, 1.25, 2.1]),
        (["950", "1.250", "2.100.000"], None, [950, 1250, 2100000]),
        (["1.250,5", "3,25"], None, [1250.5, 3.25]),
        (["1,250.5", "3.25"], None, [1250.5, 3.25]),
        (["01/02/2024"], "%d/%m/%Y", [to_seconds(2024, 2, 1)]),
        (["17", "3", "900"], "category", [1, 0, 2]),
    ],
)
def test_separators_and_type_overrides_give_the_right_values(tmp_path, cells, column_type, expected):
    path = write_column(tmp_path / "in.csv", cells, delimiter=";")
    assert (
        read(path, column_types={"a": column_type} if column_type else ()).examples[:, 0].tolist() == expected
    )


@pytest.mark.parametrize(
    ("name", "template", "distinct_count", "is_kept"),
    [
        ("a", "user{}@example.com", 5, False),
        ("a", "K-{}x", 100, False),
        ("a", "{}", 100, False),
        ("a", "9007199254740993{}", 100, False),
        ("customerId", "{}", 25, False),
        ("a", "the parcel number {} was left at the door", 25, False),
        ("a", "city{}", 25, True),
        ("year", "{}", 100, True),
        ("a", "{}.5", 100, True),
    ],
)
def test_identifiers_and_free_text_are_left_out_by_name(
    tmp_path, caplog, name, template, distinct_count, is_kept
):
    path = write_column(tmp_path / "in.csv", [template.format(i % distinct_count) for i in range(100)], name)
    assert (name in read(path).schema.columns) == is_kept
    assert (f"Leaving out {name!r}" in caplog.text) != is_kept
    assert name in read(path, column_types={name: "category"}).schema.columns


def test_pandas_frame_keeps_its_dtypes_and_values():
    frame = pd.DataFrame(
        {
            "single": np.float32([0.1, np.nan, 2.7]),
            "small": np.uint8([1, 2, 255]),
            "nullable": pd.array([1, None, 3], "Int64"),
            "large": np.int64([2**62 + 1, 2**62 + 3, 5]),
            "flag": [True, False, True],
            "grade": pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True),
            "code": pd.Categorical([30, 4, 30]),
            "text": ["a", None, "b"],
            "time": pd.to_datetime(["2024-01-02 03:04:05.123", None, "1950-01-01 00:00:00.0"]).tz_localize(
                "CET"
            ),
            "delay": pd.to_timedelta([1, 2, 90], "min"),
            "day": [dt.date(2024, 2, 29), None, dt.date(9999, 12, 31)],
            "price": [decimal.Decimal("1.10"), decimal.Decimal("2.25"), None],
            "compact": [20240229, 19991231, 20000101],
            "kind": pd.Categorical(["y", "x", "y"]),
        }
    )
    source = frame.assign(mixed=[1, "two", "six"]).set_axis([7, 2, 4])
    data = read(source, skip_columns=["mixed"], label_column="kind")
    pd.testing.assert_frame_equal(concatenate_to_frame([data]), frame)
    assert read(source).schema.table.columns[-1].categories == ("1", "six", "two")


def test_polars_frame_keeps_its_dtypes_and_values(tmp_path):
    frame = pl.DataFrame(
        {
            "size": ["S", "L", None],
            "city": ["b", "a", "b"],
            "text": ["x", "y", None],
            "flag": [True, None, False],
        },
        {"size": pl.Enum(["S", "M", "L"]), "city": pl.Categorical, "text": pl.String, "flag": pl.Boolean},
    )
    data = read(frame)
    result = concatenate_to_frame([data], data.schema.table.frame_library)
    assert (result.schema, result.rows()) == (frame.schema, frame.rows())
    write([data], 3, tmp_path / "out.parquet")
    write([data], 3, tmp_path / "out.csv")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == frame.to_dict(as_series=False)
    assert (tmp_path / "out.csv").read_text() == "size,city,text,flag\nS,b,x,true\nL,a,y,\n,b,,false\n"


def test_read_like_matches_columns_and_categories_by_name(tmp_path):
    schema = read(write_column(tmp_path / "in.csv", ["00501", "10001"])).schema
    data = read(pa.table({"extra": [0, 0, 0], "b": [5, 6, 7], "a": [10001, 7, 501]}), like=schema)
    assert data.examples.tolist() == [[1, 5], [2, 6], [0, 7]]
    with pytest.raises(IsofmError, match="'a' is absent"):
        read(pa.table({"b": [1]}), like=schema)
    with pytest.raises(IsofmError, match=r"Choose from \.csv, \.parquet"):
        write([data], 3, tmp_path / "indices.npy")
