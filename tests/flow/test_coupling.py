from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import linear_sum_assignment

from isofm import IsofmError, couple


def compute_transport_cost(x0, x1):
    return float((x0.double() - x1.double()).square().sum())


def is_row_permutation(a, b):
    return sorted(a.flatten(1).tolist()) == sorted(b.flatten(1).tolist())


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.booleans(), st.integers(0, 1000))
def test_coupling_matches_brute_force_optimum(labels, is_conditional, seed):
    y = torch.tensor(labels)
    x0, x1 = torch.randn(2, len(y), 2, 3, generator=torch.Generator().manual_seed(seed))
    orders = torch.tensor(list(permutations(range(len(y)))))
    valid_orders = orders[(y[orders] == y).all(1)] if is_conditional else orders
    optimal_order = valid_orders[(x0[valid_orders] - x1).square().flatten(1).sum(1).argmin()]
    assert torch.equal(couple(x0, x1, condition=y if is_conditional else None), x0[optimal_order])


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x,
        lambda x: x.sign() + 0.05 * x,
        lambda x: x.round(),
        lambda x: x * 0,
        lambda x: (3 * x).exp(),
        lambda x: x * 1e-6,
        lambda x: x * 50 + 128,
        lambda x: x.bfloat16(),
    ],
)
@pytest.mark.parametrize("size", [2, 64])
def test_sinkhorn_warm_start_preserves_optimum(transform, size):
    x0, x1 = torch.randn(200, size), transform(torch.randn(200, size))
    order = linear_sum_assignment(-x1.double() @ x0.double().T)[1]
    with torch.autocast("cpu", torch.bfloat16):
        paired = couple(x0, x1)
    assert is_row_permutation(paired, x0)
    assert float((paired * x1.double()).sum()) == pytest.approx(
        float((x0[order] * x1.double()).sum()), rel=1e-6
    )


def test_large_pool_recovers_known_transport_map():
    x0 = torch.randn(2048, 8)
    permuted_noise = x0[torch.randperm(2048)]
    # a convex function's gradient
    assert torch.equal(couple(x0, permuted_noise + permuted_noise.tanh() + 1), permuted_noise)


@pytest.mark.parametrize("condition_count", [4, 200, 2000])
def test_noise_stays_standard_normal_given_continuous_condition(condition_count):
    condition = torch.randn(condition_count, 2).repeat(2000 // condition_count, 1)
    x0, x1 = torch.randn(2000, 2), condition + condition.abs() * 0.3 * torch.randn(2000, 2)
    paired, is_above_median = couple(x0, x1, condition=condition), condition[:, 0] > condition[:, 0].median()
    assert stats.kstest(paired[is_above_median, 0], "norm").pvalue > 0.01
    assert all(
        is_row_permutation(paired[row::condition_count], x0[row::condition_count])
        for row in range(condition_count)
    )
    assert compute_transport_cost(paired, x1) < compute_transport_cost(x0, x1) or condition_count == 2000


def test_unconditional_coupling_biases_conditional_noise():
    x0, x1 = torch.randn(2, 400, 2)
    assert couple(x0, x1)[x1[:, 0] > 0, 0].mean() > 0.5


def test_rows_are_grouped_by_all_condition_tensors():
    x0 = torch.arange(4.0)[:, None]
    condition = {
        "label": torch.tensor([7, 7, 7, 8]),
        "style": torch.tensor([[0.5], [0.5], [1], [1]]).bfloat16(),
    }
    assert couple(x0, -x0, condition=condition).flatten().tolist() == [1, 0, 2, 3]
    assert couple(x0, -x0, condition={}).flatten().tolist() == [3, 2, 1, 0]


@pytest.mark.cuda
def test_cuda_coupling_matches_cpu():
    x0, x1, y = torch.randn(512, 16), torch.randn(512, 16), torch.arange(512) % 2
    assert torch.equal(couple(x0.cuda(), x1.cuda(), condition=y.cuda()).cpu(), couple(x0, x1, condition=y))


@pytest.mark.parametrize(
    ("x1", "condition", "message"),
    [
        (torch.ones(4, 3), None, "same shape"),
        (torch.full((4, 2), torch.nan), None, "NaN"),
        (torch.ones(4, 2), torch.ones(3), "one row for each"),
        (torch.ones(4, 2), [0, 1, 0, 1], "got int"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(x1, condition, message):
    with pytest.raises(IsofmError, match=message):
        couple(torch.randn(4, 2), x1, condition=condition)


@pytest.mark.parametrize("at_once", [1, 4, 7, 100])
def test_at_once_couples_each_chunk_of_a_class_independently(at_once):
    x0, x1, y = torch.randn(30, 1), torch.randn(30, 1), torch.arange(30) % 2
    expected = torch.empty_like(x0)
    for label in (0, 1):
        for rows in (y == label).nonzero()[:, 0].split(at_once):  # on a line, the optimal pairing is by rank
            expected[rows[x1[rows, 0].argsort()]] = x0[rows].sort(0).values
    assert torch.equal(couple(x0, x1, condition=y, at_once=at_once), expected)


@pytest.mark.parametrize("at_once", [0, -1, 2.5])
def test_at_once_must_be_positive_integer(at_once):
    with pytest.raises(IsofmError, match="`at_once` must be an integer"):
        couple(torch.randn(4, 2), torch.randn(4, 2), at_once=at_once)
