import pytest
import torch

from isofm.data import Schema
from isofm.metrics.features import get_offline_features, load_features, select_features
from isofm.utils.errors import IsofmError

CPU = torch.device("cpu")
IMAGE = Schema(kind="image", shape=(4, 4, 3), dtype="uint8")
VECTOR = Schema(kind="array", shape=(3,), dtype="float32")


def test_offline_features_are_random_for_images_only():
    assert (get_offline_features(IMAGE), get_offline_features(VECTOR)) == ("random", None)


@pytest.mark.parametrize(
    ("requested", "schema", "prefer_fid", "expected"),
    [
        (None, IMAGE, True, "inception"),
        (None, IMAGE, False, "random"),
        ("pixels", IMAGE, True, "pixels"),
        (None, VECTOR, True, None),
        (torch.tanh, VECTOR, False, torch.tanh),
    ],
)
def test_select_features(requested, schema, prefer_fid, expected):
    assert select_features(requested, schema, prefer_fid=prefer_fid) == expected


@pytest.mark.parametrize("name", ["random", "pixels"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (28, 28, 1), (20, 45, 3)])
def test_features_do_not_depend_on_the_batch(name, shape):
    images, features = torch.randint(256, (5, *shape), dtype=torch.uint8), load_features(name, CPU)
    # The random features are square roots, which amplify rounding near zero.
    torch.testing.assert_close(features(images)[3:4] ** 2, features(images[3:4]) ** 2, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("choice", "message"),
    [("vgg", "Choose from inception"), (lambda x: x[0], "one row for each"), (lambda x: x / 0, "NaN")],
)
def test_invalid_features_are_rejected(choice, message):
    with pytest.raises(IsofmError, match=message):
        load_features(choice, CPU)(torch.ones(5, 4, 4, 3, dtype=torch.uint8))
