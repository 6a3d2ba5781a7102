import numpy as np
import pytest
import scipy.fft

from isofm.nets.sequence import get_dct_matrix
from isofm.training.api import plan


@pytest.mark.parametrize("length", [1, 5, 256])
def test_dct_matrix_matches_scipy(length):
    expected = scipy.fft.dct(np.eye(length), axis=0, norm="ortho")
    assert get_dct_matrix(length).numpy() == pytest.approx(expected, abs=1e-4)


def test_it_is_the_default_for_short_sequences():
    assert plan(np.random.default_rng(0).normal(size=(10, 24, 2))).net == "seq-s"
