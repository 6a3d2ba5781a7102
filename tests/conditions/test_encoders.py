import numpy as np
import pytest
import torch

from isofm.conditions import ConditionEncoders
from isofm.data import read
from isofm.utils.errors import IsofmError

ARRAYS = {"data": np.eye(2), "labels": [0, 1], "condition": [10.0, 30.0]}
CPU = torch.device("cpu")


def fit_encoders(data):
    encoders = ConditionEncoders(data.schema)
    encoders.fit(data)
    return encoders


def test_condition_at_its_mean_differs_from_the_null_condition():
    encoders = fit_encoders(read(ARRAYS))
    inputs = encoders.encode({"label": torch.tensor([1, 0]), "vector": torch.tensor([[20.0], [30.0]])})
    assert {name: rows.tolist() for name, rows in inputs.items()} == {
        "label": [1, 0],
        "vector": [[0, 1], [1, 1]],
    }
    null = encoders.get_null(CPU)
    assert {name: row.tolist() for name, row in null.items()} == {"label": 2, "vector": [0, 0]}


def test_unconditional_data_has_no_null_condition():
    assert fit_encoders(read(ARRAYS, unconditional=True)).get_null(CPU) == {}


def test_fit_rejects_conditions_that_float64_cannot_represent():
    data = read(ARRAYS | {"condition": [0, 2**60]})
    with pytest.raises(IsofmError, match=r"condition reaches .* too large"):
        fit_encoders(data)
