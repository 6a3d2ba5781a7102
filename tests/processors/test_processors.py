import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from isofm.data import Dataset, Schema, read, storage, write
from isofm.processors import create_processor
from isofm.utils.errors import IsofmError


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def fit_processor(data):
    return create_processor(data.schema).fit(data)


def encode_and_decode(data):
    schema = Schema.model_validate_json(data.schema.model_dump_json())
    assert schema == data.schema
    processor = create_processor(schema).fit(data)
    x = processor.encode(torch.tensor(data.examples))
    assert x.dtype == torch.float32 and x.shape[1:] == processor.model_shape
    return processor.decode(x).numpy()


@given(
    st.sampled_from(["bool", "int8", "uint16", "int32", "int64", "float16", "float32", ">f8"]).flatmap(
        lambda dtype: arrays.arrays(
            dtype, arrays.array_shapes(min_dims=2, max_dims=5, max_side=4), elements=st.integers(0, 1)
        )
    ),
    st.integers(1, 100),
)
def test_array_round_trip_preserves_units_and_dtype(values, factor):
    values = (values * factor).astype(values.dtype)
    decoded = encode_and_decode(read({"data": values}))
    assert decoded.dtype.name == values.dtype.name
    np.testing.assert_allclose(decoded.astype(float), values.astype(float), atol=1e-4)


def test_large_offset_preserves_precision():
    values = 1.7e12 + sample_normal(500, 2)
    data = read(values)
    x = fit_processor(data).encode(torch.tensor(values))
    assert x.std(0).tolist() == pytest.approx([1, 1], abs=0.01)
    np.testing.assert_array_equal(encode_and_decode(data), values)


def test_chunked_statistics_match_numpy(monkeypatch):
    values = np.sort(sample_normal(1000, 3) * [1, 50, 1e-6] + [0, 1e6, 3], axis=0)
    unchunked_fingerprint = read(values).compute_fingerprint()
    monkeypatch.setattr(storage, "CHUNK_VALUES", 100)
    data = read(values)
    scaler = fit_processor(data).scaler
    np.testing.assert_allclose(scaler.mean, values.mean(0), rtol=1e-10)
    np.testing.assert_allclose(scaler.scale, values.std(0), rtol=1e-7)
    assert data.compute_fingerprint() == unchunked_fingerprint


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decode_keeps_constants_exact(dtype):
    values = np.column_stack([np.full(50, 0.1), sample_normal(50)]).astype(dtype)
    decoded = fit_processor(read(values)).decode(10 * torch.randn(200, 2)).numpy()
    assert (decoded[:, 0] == values[0, 0]).all()


def test_three_axis_arrays_are_channels_first_in_model_space():
    assert fit_processor(read(sample_normal(3, 8, 6, 2))).model_shape == (2, 8, 6)
    assert fit_processor(read(sample_normal(3, 2, 8, 6))).model_shape == (2, 8, 6)


def test_fit_rejects_integers_that_float64_cannot_represent():
    data = read(np.array([[0], [2**60]]))
    with pytest.raises(IsofmError, match="too large"):
        fit_processor(data)


def test_images_are_encoded_channels_first_from_minus_one_to_one():
    images = (np.arange(4 * 8 * 10 * 3) % 256).astype(np.uint8).reshape(4, 8, 10, 3)
    data = read(torch.tensor(images).permute(0, 3, 1, 2))
    x = fit_processor(data).encode(torch.tensor(images))
    np.testing.assert_allclose(x, images.transpose(0, 3, 1, 2) / 255 * 2 - 1, atol=1e-6)
    np.testing.assert_array_equal(encode_and_decode(data), images)


def test_decoded_table_keeps_its_header_integer_columns_and_sign(tmp_path):
    columns = {"size": [1.5, -2.25, 10.125], "kind": ["café", "007", "café"], "count": [3, 1200, 5]}
    data = read(pa.table(columns), label_column="kind", layout="array")
    decoded = fit_processor(data).decode(3 * torch.randn(99, 2)).numpy()
    write([Dataset(decoded, np.zeros(99, int), None, data.schema)], 99, tmp_path / "decoded.parquet")
    columns = pq.read_table(tmp_path / "decoded.parquet").to_pydict()
    assert list(columns) == ["size", "kind", "count"] and set(columns["kind"]) == {"007"}
    assert columns["count"] == decoded[:, 1].tolist() and isinstance(columns["count"][0], int)
    assert min(columns["count"]) == 0
