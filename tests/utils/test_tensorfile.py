import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isofm import IsofmError
from isofm.utils import tensorfile
from isofm.utils.tensorfile import CorruptFileError, read_tensors, write_tensors

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
TENSORS = st.builds(
    lambda shape, dtype: (9 * torch.rand(shape)).to(dtype).transpose(0, -1),
    st.lists(st.integers(0, 3), max_size=4),
    st.sampled_from(DTYPES),
)
HEADERS = st.dictionaries(
    st.text(), st.none() | st.integers() | st.text() | st.lists(st.floats(allow_nan=False))
)


@given(tensors=st.dictionaries(st.text(), TENSORS, max_size=4), header=HEADERS)
def test_tensors_and_header_round_trip(tmp_path_factory, tensors, header):
    path = tmp_path_factory.mktemp("round-trip") / "file"
    write_tensors(path, tensors, header)
    actual = read_tensors(path)
    torch.testing.assert_close(actual.tensors, tensors, rtol=0, atol=0)
    assert (actual.header, actual.version) == (header, tensorfile.FORMAT)


def test_corruption_of_any_byte_is_detected(tmp_path):
    path = tmp_path / "file"
    write_tensors(path, {"a": torch.rand(2, 3)}, {"update": 7})
    content = path.read_bytes()
    version_index = re.search(rb'"format\\": (\d)', content).start(1)
    for index in range(len(content)):
        # A larger version is indistinguishable from a newer format, so that digit is corrupted to 0.
        corrupt_byte = b"0" if index == version_index else bytes([content[index] ^ 1])
        path.write_bytes(content[:index] + corrupt_byte + content[index + 1 :])
        with pytest.raises(CorruptFileError):
            read_tensors(path)


def test_newer_format_error_names_the_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensorfile, "FORMAT", 99)
        write_tensors(tmp_path / "file", {}, {})
    with pytest.raises(IsofmError, match=r"format 99.*Upgrade"):
        read_tensors(tmp_path / "file")
