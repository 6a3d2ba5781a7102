"""The penalty's mathematics."""

import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from isofm import Convention, IsofmError, isokinetic
from isofm.flow.lookahead import sample_lookahead
from isofm.flow.penalty import compute_row_penalties

CPU = torch.device("cpu")
PENALTY_FORMS = [{}, {"strength": 4.0}, {"strength": 4.0, "squared": True}]


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def compute_gradient(loss, net):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [*net.first.parameters(), net.last.weight])]
    )


def compute_algorithm_1_loss(model, x0, x1, t, eta, weight=4.0, alpha=2.0):
    """The paper's training step, line by line."""
    x_t = (1 - t[:, None]) * x0 + t[:, None] * x1
    v_curr = model(x_t, t)
    loss_fm = ((v_curr - (x1 - x0)) ** 2).sum(1).mean()
    eps = torch.minimum(eta.exp(), 0.999 * (1 - t)).clamp(min=1e-4)
    with torch.no_grad():
        v_next = model(x_t + eps[:, None] * v_curr, t + eps)
    w = (1 - t) ** alpha / eps
    s = torch.linalg.vector_norm(v_curr.detach(), 2, dim=1) + 1e-6
    return loss_fm + weight * (w * torch.linalg.vector_norm((v_curr - v_next) / s[:, None], 1, dim=1)).mean()


@pytest.mark.parametrize("alpha", [2.0, 0.5])
def test_loss_and_gradient_match_algorithm_1_divided_by_dimension(make_net, alpha):
    net = make_net(3072).double()
    x0, x1 = torch.randn(2, 32, 3072, dtype=torch.float64)
    t = torch.randn(32, dtype=torch.float64).sigmoid()
    eta = -1.5 + 0.8 * torch.randn(32, generator=make_generator())
    expected = compute_algorithm_1_loss(net, x0, x1, t, eta.double(), alpha=alpha) / 3072

    v, penalty = isokinetic(
        net, x0.lerp(x1, t[:, None]), t, strength=4.0, alpha=alpha, generator=make_generator()
    )
    actual = (v - (x1 - x0)).square().mean() + penalty

    assert penalty > 1e-3 * actual
    assert_close(actual, expected, rtol=1e-6, atol=0)
    assert_close(compute_gradient(actual, net), compute_gradient(expected, net), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("alpha", [2, 4])
@pytest.mark.parametrize("size", [1, 2, 8])  # the acceleration is all radial in one dimension
def test_automatic_penalty_and_gradient_match_documented_formula(make_net, alpha, size):
    net = make_net(size).double()
    x, t = torch.randn(16, size, dtype=torch.float64), torch.linspace(0, 0.97, 16, dtype=torch.float64)
    torch.nn.init.normal_(net.last.weight)
    expected = 0
    for x_i, t_i in zip(x[:, None], t[:, None], strict=True):
        remaining = 1 - t_i.item()
        eps, v = min(0.25, 0.999 * remaining), net(x_i, t_i)
        difference = v - net(x_i + eps * v, t_i + eps).detach()
        a, speed = difference.norm().item() / size**0.5 / eps, v.norm().item() / size**0.5
        r = ((difference * x_i).sum() / difference.norm() / x_i.norm()).item() ** 2
        w = 1.1 * alpha * remaining**alpha * (1 - r) + 200 * eps**2 * remaining**32 * r**4
        expected += w / eps * (difference**2).mean() / (1 + 3 * a * speed) / 16

    penalty = isokinetic(net, x, t, alpha=alpha, lookahead=0.25).penalty
    assert_close(penalty, expected, rtol=1e-4, atol=0)
    assert_close(compute_gradient(penalty, net), compute_gradient(expected, net), rtol=1e-3, atol=1e-7)


def compute_gradient_magnitude(acceleration, *, speed=2.0, t=0.5, eps=0.1, **form):
    """The penalty's gradient with respect to v, on a one-dimensional path with constant acceleration."""
    v = torch.tensor([[speed]], dtype=torch.float64, requires_grad=True)

    def velocity(x, time):
        return v + acceleration * (time[:, None] - t)

    penalty = isokinetic(velocity, torch.zeros_like(v), v.new_tensor([t]), lookahead=eps, **form).penalty
    return torch.autograd.grad(penalty, v)[0].abs().item()


@pytest.mark.parametrize("eps", [0.001, 0.3])
@pytest.mark.parametrize("speed", [0.0, 0.5, 20.0])
def test_automatic_gradient_saturates_at_bound_inverse_to_speed(speed, eps):
    magnitudes = [compute_gradient_magnitude(10.0**power, speed=speed, eps=eps) for power in range(-2, 7)]
    bound = 1.1 * 4 / 3 * 0.5**2 / max(speed, 0.01)
    assert magnitudes == sorted(magnitudes)
    assert 0.999 * bound < magnitudes[-1] <= bound


def test_automatic_gradient_vanishes_with_acceleration_unlike_fixed_weight():
    assert compute_gradient_magnitude(0.0) == 0
    for acceleration in (1e-3, 1e-6):
        assert compute_gradient_magnitude(acceleration) == pytest.approx(
            1.1 * 4 * 0.5**2 * acceleration, rel=0.01
        )
        assert compute_gradient_magnitude(acceleration, strength=4) == pytest.approx(
            compute_gradient_magnitude(1.0, strength=4)
        )


def test_squared_form_is_equation_14():
    x, t = torch.randn(8, 5), torch.rand(8) / 2
    _, penalty = isokinetic(lambda x, t: x, x, t, strength=3.0, squared=True, lookahead=0.25)
    assert_close(penalty, 3 * (0.25 * x).square().mean())


@pytest.mark.parametrize("form", PENALTY_FORMS)
@pytest.mark.parametrize("shape", [(), (2,), (3, 32, 32), (7, 5)])
def test_penalty_is_invariant_to_example_size(form, shape):
    def compute_penalty(x):
        return isokinetic(lambda x, t: x.sin() + 2, x, t, generator=make_generator(), **form).penalty

    x, t = torch.randn(8), torch.rand(8)
    assert_close(
        compute_penalty(x.reshape(8, *[1] * len(shape)).expand(8, *shape)), compute_penalty(x[:, None])
    )


@pytest.mark.parametrize("form", PENALTY_FORMS)
def test_penalty_is_zero_for_straight_paths_and_positive_for_curved_paths(form, mixture):
    x, t = torch.randn(64, 2).double(), torch.rand(64).double()
    assert isokinetic(lambda x, t: x / (1 + t[:, None]), x, t, **form).penalty < 1e-12
    assert isokinetic(mixture, x, t, **form).penalty > 1e-3


@pytest.mark.parametrize("form", PENALTY_FORMS)
def test_conventions_agree(form, mixture, converted_mixture):
    velocity, convention, to_model_time = converted_mixture
    x, t = torch.randn(32, 2).double(), torch.rand(32).double() * 0.7
    settings = {"lookahead": 0.2, "reduction": "none", **form}
    v, penalty = isokinetic(velocity, x, to_model_time(t), convention=convention, **settings)
    assert torch.equal(v, velocity(x, to_model_time(t)))
    assert_close(penalty, isokinetic(mixture, x, t, **settings).penalty)


@pytest.mark.parametrize("form", PENALTY_FORMS)
@pytest.mark.parametrize("predicts", ["velocity", "data"])
def test_untrained_network_gradient_is_bounded_including_endpoints(make_net, form, predicts):
    def velocity(x, t):
        assert 0 <= t.min() <= t.max() <= 1
        return net(x, t)

    net, t = make_net(), torch.cat([torch.linspace(0, 1, 101), torch.tensor([0.9999, 0.999999])])
    _, penalty = isokinetic(
        velocity, torch.randn(103, 4), t, convention=Convention(predicts=predicts), **form
    )
    assert compute_gradient(penalty, net).norm() < (10 if predicts == "velocity" else 1000)


def test_second_pass_times_keep_shape_and_are_not_rounded():
    received_times = []
    timesteps = torch.tensor([[1000], [500]])
    sd3 = Convention(noise_at=1, time_scale=1000)
    isokinetic(
        lambda x, t: received_times.append(t) or x,
        torch.ones(2, 3),
        timesteps,
        lookahead=0.0625,
        convention=sd3,
    )
    assert_close(received_times[1], torch.tensor([[937.5], [437.5]]))


@pytest.mark.parametrize("form", PENALTY_FORMS)
def test_padding_is_excluded_from_penalty_and_gradient(form):
    def velocity(x, t):
        return (weight * x).sin() + t[:, None, None]

    weight = torch.tensor(1.5, requires_grad=True)
    x, t, lengths = torch.randn(4, 6, 3), torch.rand(4), torch.tensor([6, 4, 1, 0])
    mask = torch.arange(6) < lengths[:, None]
    settings = {"lookahead": 0.1, "reduction": "none", **form}

    def evaluate_with_nan_padding(x, t):
        return velocity(x, t).where(mask[..., None], math.nan)

    batched = isokinetic(evaluate_with_nan_padding, x, t, mask=mask, **settings).penalty
    per_row = torch.cat(
        [isokinetic(velocity, x[[i], : lengths[i]], t[[i]], **settings).penalty for i in range(3)]
    )
    assert_close(batched, torch.cat([per_row, torch.zeros(1)]))
    assert_close(*(torch.autograd.grad(penalty.sum(), weight) for penalty in (batched, per_row)))


def test_second_pass_runs_with_probability_p_iso():
    calls = []
    x, t = torch.ones(2, 1), torch.zeros(2)
    penalties = [isokinetic(lambda x, t: calls.append(1) or x, x, t, p_iso=0.3).penalty for _ in range(300)]
    applied = sum(penalty > 0 for penalty in penalties)
    assert 65 < applied < 115
    assert len(calls) == 300 + applied


@pytest.mark.parametrize(
    ("lookahead", "distribution"),
    [
        ("lognormal", stats.lognorm(0.8, scale=math.exp(-1.5))),
        ("beta", stats.beta(2, 5)),
        (torch.distributions.Uniform(0.1, 0.3), stats.uniform(0.1, 0.2)),
    ],
)
def test_lookahead_matches_distribution_and_uses_generator(lookahead, distribution):
    state = torch.get_rng_state()
    eps = sample_lookahead(lookahead, 5000, CPU, make_generator())
    assert stats.kstest(eps, distribution.cdf).pvalue > 0.01
    assert torch.equal(eps, sample_lookahead(lookahead, 5000, CPU, make_generator()))
    assert not torch.equal(eps, sample_lookahead(lookahead, 5000, CPU, make_generator(1)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("form", PENALTY_FORMS)
def test_row_subsampling_is_unbiased_in_value_and_gradient(make_net, form):
    def velocity(x, t, condition):
        assert len(x) == 4
        return net(x, t, condition["y"])

    net, x, t, y = make_net(), torch.randn(12, 4), torch.linspace(0, 0.8, 12), torch.arange(12) % 4
    v, eps, mask = net(x, t, y), torch.full((12,), 0.15), torch.tensor([[True, True, False, True]])
    offsets = (torch.arange(200) + 0.5) / 200
    settings = {"condition": {"y": y}, "share": 0.3, "mask": mask, **form}
    mean = (
        sum(compute_row_penalties(velocity, x, t, v, eps, offset=offset, **settings) for offset in offsets)
        / 200
    )
    full = isokinetic(net, x, t, condition=y, lookahead=0.15, mask=mask, reduction="none", **form).penalty
    assert_close(mean, full, rtol=0.12, atol=0)
    expected = compute_gradient(full.mean(), net)
    assert (compute_gradient(mean.mean(), net) - expected).norm() < 0.02 * expected.norm()


def test_row_subsampling_is_proportional_to_time_weight():
    t = torch.linspace(0, 1, 1000)
    penalty = isokinetic(
        lambda x, t: x, torch.ones(1000, 1), t, strength=4, share=0.2, reduction="none"
    ).penalty
    assert (penalty[:500] > 0).sum() == pytest.approx(200 * 7 / 8, abs=2)


def test_row_penalties_compile_as_one_graph(make_net):
    def compute_penalties(x, t, y, eps, offset):
        return compute_row_penalties(net, x, t, net(x, t, y), eps, condition=y, share=0.5, offset=offset)

    net = make_net()
    inputs = torch.randn(8, 4), torch.rand(8), torch.arange(8) % 4, torch.rand(8), torch.rand(())
    assert_close(
        torch.compile(compute_penalties, backend="aot_eager", fullgraph=True)(*inputs),
        compute_penalties(*inputs),
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strength": "strong"}, "strength"),
        ({"strength": -1}, "strength"),
        ({"squared": True}, "strength=4"),
        ({"p_iso": 2}, "p_iso"),
        ({"share": 0}, "share"),
        ({"reduction": "sum"}, "reduction"),
        ({"lookahead": "normal"}, "lookahead"),
        ({"lookahead": 0}, "lookahead"),
        ({"t": 0.5}, "one time per row"),
        ({"t": torch.full((4,), 500)}, "time_scale=1000"),
        ({"mask": torch.ones(4, 5)}, "leading axes"),
        ({"velocity": lambda x, t: (x,)}, "returned tuple"),
        ({"velocity": lambda x, t: x[:, :1]}, r"returned \(4, 1, 5\)"),
        ({"velocity": lambda x, t, y: x, "condition": torch.ones(3), "share": 0.5}, "one row for each"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(overrides, message):
    with pytest.raises(IsofmError, match=message):
        isokinetic(**{"velocity": lambda x, t: x, "x": torch.ones(4, 3, 5), "t": torch.rand(4), **overrides})
