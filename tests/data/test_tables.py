import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from isofm.data import read, spreadsheets, write
from isofm.utils.errors import IsofmError, parameter_formatter

CLEAN_CSV = "size,kind,count\n1.5,café,3\n-2.25,007,1200\n10.125,café,5\n"
EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_csv_text(tmp_path):
    def read_text(text, encoding="utf-8", **options):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read(tmp_path / "table.csv", **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        EUROPEAN_CSV,
        CLEAN_CSV.replace("é", "e\u0301", 1),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", "|"),
        CLEAN_CSV.replace(",", ", "),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        "\n" + CLEAN_CSV.replace("\n", "\n\n") + ",,\n",
        CLEAN_CSV.replace("\n", ",\n"),
        "Measurements, 2024\n\n" + CLEAN_CSV,
        "Measurements,,\n" + CLEAN_CSV,
        "sep=;\n" + EUROPEAN_CSV,
        'size,kind,count\n"1,5",café,3\n"-2,25",007,1200\n"10,125",café,5',
    ],
)
def test_csv_dialects_give_the_same_table(read_csv_text, text):
    data = read_csv_text(text, label_column="kind")
    assert data.examples.tolist() == [[1.5, 3], [-2.25, 1200], [10.125, 5]]
    assert data.schema.columns == ("size", "kind", "count")
    assert (data.schema.classes, data.labels.tolist()) == (("007", "café"), [1, 0, 1])


def test_decimal_commas_single_columns_and_pandas_default_names_are_parsed(read_csv_text):
    assert read_csv_text("a;b\n1,5;2,5\n3,5;4,5\n").examples.tolist() == [[1.5, 2.5], [3.5, 4.5]]
    assert read_csv_text("a\n1.5\n2\n").examples.tolist() == [[1.5], [2]]
    assert read_csv_text("0,1\n5,6\n").schema.columns == ("0", "1")  # as pandas names them


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN_CSV, {"layout": "array"}, r"'kind' must be a number.*row 1 is 'café'.*`skip_columns`"),
        (CLEAN_CSV, {"condition_columns": ["kind"]}, r"'kind' must be a number.*row 1 is 'café'"),
        (CLEAN_CSV, {"condition_columns": ["size"], "label_column": "size"}, "is in both"),
        (CLEAN_CSV, {"column_types": {"size": "integer"}}, r"'size' must be an integer.*row 1 is '1.5'"),
        (CLEAN_CSV, {"column_types": ["size=float"]}, "takes NAME=TYPE"),
        (CLEAN_CSV, {"column_types": ["siz=integer"]}, "Did you mean 'size'"),
        (CLEAN_CSV, {"label_column": "knid"}, "Did you mean 'kind'"),
        (CLEAN_CSV, {"label_column": "KIND"}, "Did you mean 'kind'"),
        (CLEAN_CSV, {"skip_columns": ["note"]}, "`skip_columns`: there is no column 'note'"),
        (CLEAN_CSV, {"encoding": "cp1252"}, "UTF-8"),
        ("a,b\n1,2\n3,4\n5,\n", {"layout": "array"}, r"'b' is empty.*row 3.*`skip_incomplete`"),
        ("a,b\n1,2\n3,4\n5,\n", {"condition_columns": "b"}, r"'b' is empty.*row 3"),
        ("a,b\n1,2\n3,inf\n", {}, r"'b' is empty or not finite.*row 2"),
        ("a,b\n1,cat\n3,NA\n", {"label_column": "b"}, r"'b' is empty.*row 2"),
        ("a,b\n1,cat\n3,?\n", {"label_column": "b"}, r"'b' is empty.*row 2"),
        ("a;b\n950;1\n1.250;2\n2.100;3\n", {}, r"'a' \('1.250'\) may mark decimals or thousands"),
        ("a;b\n1.251;1\n2.102;3\n", {}, r"'a' \('1.251'\) may mark decimals or thousands"),
        ("a\tb\n950\t1\n1.250\t2\n2.100\t3\n", {}, "decimals or thousands"),
        ("a,b\n$1.50,1\n$2.25,2\n", {}, r"'a' must be a number.*row 1 is '\$1.50'"),
        ("a,b\n9007199254740993,1\n", {"column_types": "a=integer"}, r"'a' must be an integer of at most 2"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", {}, r"column 'a'.*a=%m/%d/%Y.*a=%d/%m/%Y"),
        ("a,b\n2024-01-02,1\n2024-02-30,2\n2024-03-01,2\n", {}, "row 2 is '2024-02-30'"),
        ("a,b\n1,x\n3,\n", {"label_column": "b"}, r"'b' is empty.*row 2"),
        ("a,b\n1,2\n3,4\n#5,6\n", {}, "row 3 is '#5'"),
        ("a,b\n1,2\n3\n4,5\n", {}, "Line 3 has 1 cell"),
        ("a,b\n1,2\n3,4,5\n4,5\n", {}, "Line 3 has 3 cell"),
        ('a,b\n1,"2\n3,4\n', {}, "quotes"),
        ("1.5,2\n3,4\n", {}, "Add a header"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "Line 2 is the first with 3 cells"),
        (",a,b\n0,1,2\n1,3,4\n", {}, "`skip_columns='column1'`"),
        (",a\n0,1\n1,3\n", {}, "`skip_columns='column1'`"),
        ("a,b\nx,1\ny,2\nTotal,3\n", {}, "last row has 'Total' in column 'a'"),
        ("a,a\n1,2\n", {}, "More than one column"),
        ('a,b\n"1,234",2\n"5,678",3\n', {}, "decimals or thousands"),
        ("a;b\n1,5;2\n1.234;3\n", {}, "decimals or thousands"),
        ("a,b\n", {}, "at least one row"),
        ("a,b\n1,\n2,\n", {"skip_incomplete": True}, "no complete rows"),
    ],
)
def test_csv_errors_name_the_location_and_the_remedy(read_csv_text, monkeypatch, text, options, message):
    monkeypatch.setattr(spreadsheets, "BATCH_CELLS", 4)
    with pytest.raises(IsofmError, match=message):
        read_csv_text(text, **options)


def test_skip_options_drop_columns_and_log_the_skipped_row_count(read_csv_text, caplog):
    text = "a,note,region\n1,x,US\nNA,y,EU\n3,,EU\n"
    data = read_csv_text(text, label_column="region", skip_columns=["note"], skip_incomplete=True)
    assert (data.examples.tolist(), data.schema.classes) == ([[1], [3]], ("EU", "US"))
    assert "1 incomplete row" in caplog.text
    assert read_csv_text(CLEAN_CSV, label_column="kind", unconditional=True).schema.columns == (
        "size",
        "count",
    )


def test_errors_use_the_active_parameter_formatter(read_csv_text):
    token = parameter_formatter.set(lambda name, value: f"<{name} {value}>")
    try:
        with pytest.raises(IsofmError, match="<skip_columns column1>"):
            read_csv_text(",a\n0,1\n1,3\n")
    finally:
        parameter_formatter.reset(token)


def test_csv_output_keeps_the_header_and_integer_columns(read_csv_text, tmp_path):
    write([read_csv_text(EUROPEAN_CSV, label_column="kind")], 3, tmp_path / "same.csv")
    assert (tmp_path / "same.csv").read_text("utf-8") == CLEAN_CSV


def test_parquet_tables_are_read_and_validated(tmp_path):
    columns = {
        "a": pa.array([0.5, 2, None], pa.float32()),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "nested": [[1], [2], [3]],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "table.parquet")
    with pytest.raises(IsofmError, match=r"'nested'.*`skip_columns`"):
        read(path, label_column="kind")
    with pytest.raises(IsofmError, match=r"'a' is empty.*row 3"):
        read(path, label_column="kind", skip_columns=["nested"], layout="array")
    data = read(path, label_column="kind", skip_columns=["nested"], skip_incomplete=True)
    assert (data.examples.tolist(), data.labels.tolist()) == ([[0.5], [2]], [0, 1])
    path.write_text("a,b\n1,2\n")
    with pytest.raises(IsofmError, match="not a Parquet file"):
        read(path)


def test_data_frame_matches_csv_and_pandas_index_is_skipped(read_csv_text, tmp_path):
    columns = {"size": [1.5, -2.25, 10.125], "kind": ["café", "007", "café"], "count": [3, 1200, 5]}
    frame = pa.table(columns | {"__index_level_0__": [7, 2, 4]})
    pq.write_table(frame, tmp_path / "shuffled.parquet")
    expected = read_csv_text(CLEAN_CSV, label_column="kind").compute_fingerprint()
    for source in (frame, tmp_path / "shuffled.parquet"):
        assert read(source, label_column="kind").compute_fingerprint() == expected
