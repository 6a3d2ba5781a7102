import numpy as np
import pytest

from isofm import IsofmError
from isofm.data import read
from isofm.model.request import find_class_index

NAMED_CLASSES = {"labels": [0, 1], "classes": ["dog", "cat", "unseen"]}


def read_schema(arrays):
    return read({"data": np.eye(2)} | arrays).schema


@pytest.mark.parametrize(
    ("arrays", "label", "expected"),
    [
        (NAMED_CLASSES, "dog", 0),
        (NAMED_CLASSES, "cat", 1),
        (NAMED_CLASSES, 1, 1),
        (NAMED_CLASSES, "1", 1),
        ({"labels": [b"dog", b"cat"]}, "dog", 1),
        ({"labels": [10, 2]}, "10", 1),
        ({"labels": [[1.0], [-1.0]]}, -1, 0),
        ({"labels": [7, 7]}, 7, 0),
        ({"labels": [1, 2]}, 1, 0),  # the class named "1", not index 1
    ],
)
def test_find_class_index_accepts_a_name_or_an_unambiguous_index(arrays, label, expected):
    assert find_class_index(read_schema(arrays), label) == expected


@pytest.mark.parametrize(
    ("arrays", "label", "message"),
    [
        (NAMED_CLASSES, "cta", "Did you mean 'cat'"),
        (NAMED_CLASSES, "unseen", "no examples of class 'unseen'"),
        (NAMED_CLASSES, 2, "no examples of class 'unseen'"),
        (NAMED_CLASSES, 3, "no class '3'"),
        (NAMED_CLASSES, -1, "no class '-1'"),
        ({"labels": [3, 7]}, 0, "no class '0'"),  # numeric names make an index ambiguous
        ({}, 0, "without labels"),
    ],
)
def test_find_class_index_rejects_unknown_and_empty_classes(arrays, label, message):
    with pytest.raises(IsofmError, match=message):
        find_class_index(read_schema(arrays), label)
