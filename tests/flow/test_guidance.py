import pytest
import torch
from torch.testing import assert_close

from isofm import IsofmError, guided
from isofm.flow.guidance import add_learned_guidance


@pytest.mark.parametrize("scale", [0.0, 1.0, 2.5])
def test_guidance_extrapolates_from_the_null_condition(make_net, scale):
    net, x, t, y = make_net(), torch.randn(6, 4), torch.rand(6), torch.arange(6) % 3
    v_null = net(x, t, torch.full((6,), 3))
    assert_close(guided(net, scale, null=3)(x, t, y), v_null + scale * (net(x, t, y) - v_null))


@pytest.mark.parametrize("null_shape", [(), (4,), (1, 4), (6, 4)])
def test_each_condition_tensor_uses_its_own_null(null_shape):
    def velocity(x, t, condition):
        return condition["text"] + condition["label"][:, None]

    condition = {"text": torch.randn(6, 4), "label": torch.arange(6), "unused": None}
    null = {"label": 10, "unused": None, "text": torch.ones(null_shape)}
    v = guided(velocity, 2.0, null=null)(torch.zeros(6, 4), torch.tensor(0.5), condition)
    assert_close(v, 2 * velocity(None, None, condition) - 11)


@pytest.mark.parametrize(
    ("condition", "null", "message"),
    [
        (None, 0, "needs a condition"),
        ({}, 0, "needs a condition"),
        (torch.ones(1, 3), 0, "one row for each"),
        (torch.ones(2, 3), torch.ones(4), "null must be"),
        ({"a": torch.ones(2)}, {"b": 0}, "null must be"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(condition, null, message):
    with pytest.raises(IsofmError, match=message):
        guided(lambda x, t, y: x, 2.0, null=null)(torch.ones(2, 3), torch.ones(2), condition)


def average_over_offsets(velocity, x, t, v, target, *, offset_count=2000, **settings):
    """Integrate the learned-guidance target over `offset` with the midpoint rule."""
    offsets = (torch.arange(offset_count, dtype=t.dtype) + 0.5) / offset_count
    targets = [
        add_learned_guidance(velocity, x, t, v, target, offset=offset, **settings) for offset in offsets
    ]
    return torch.stack(targets).mean(0)


@pytest.mark.parametrize(("scale", "ramp"), [(1.0, 1.0), (2.0, 1.0), (4.0, 0.5)])
def test_learned_guidance_is_unbiased_over_offset(make_net, scale, ramp):
    def velocity(x, t, condition):
        assert len(x) == 3  # a quarter of the 10 rows, rounded up
        return net(x, t, condition["label"])

    net, (x, target) = make_net().double(), torch.randn(2, 10, 4).double()
    t, eligible = torch.linspace(0.05, 0.95, 10).double(), torch.tensor([1, 0, 1, 1, 1, 1, 1, 1, 0, 1])
    v, v_null = net(x, t, torch.arange(10) % 3), net(x, t, torch.full((10,), 3))
    settings = {
        "scale": scale,
        "null": {"label": torch.tensor(3)},
        "ramp": ramp,
        "eligible": eligible.double(),
    }
    actual = average_over_offsets(velocity, x, t, v, target, **settings)

    expected, guided_rows = target.clone(), [0, 2, 3, 4, 5]  # eligible, and t < 0.6
    expected[guided_rows] += ramp * (1 - 1 / scale) * (v - v_null).detach()[guided_rows]
    assert_close(actual, expected, atol=2e-3, rtol=0)
    assert not actual.requires_grad


@pytest.mark.parametrize("scale", [1.5, 3.0])
def test_learned_guidance_converges_to_guided_velocity(mixture, scale):
    """Iterate v <- E[target], which is exact regression, on a mixture whose components are the classes."""

    def velocity(x, t, y):
        component_velocities = mixture.compute_components(x, t)[1]
        return torch.cat([component_velocities, mixture(x, t)[:, None]], 1)[torch.arange(len(x)), y]

    # Each of the four rows with t < 0.6 has a selection probability of 1 / 2, so four offsets are exact.
    x, y = torch.randn(8, 2).double(), torch.arange(8) % 3
    t = torch.tensor([0.1, 0.7, 0.2, 0.8, 0.4, 0.9, 0.55, 0.65]).double()
    conditional, v = velocity(x, t, y), torch.zeros_like(x)
    for _ in range(50):
        v = average_over_offsets(
            velocity, x, t, v, conditional, offset_count=4, scale=scale, null=torch.tensor(3)
        )

    expected = guided(velocity, scale, null=3)(x, t, y)
    assert (expected - conditional).norm(dim=1).min() > 1e-2
    assert_close(v[::2], expected[::2], atol=1e-4, rtol=0)
    assert torch.equal(v[1::2], conditional[1::2])


def test_learned_guidance_without_eligible_rows_keeps_target():
    x, target, t = torch.randn(8, 2), torch.randn(8, 2), torch.full((8,), 0.9)
    settings = {"scale": 2.0, "null": torch.tensor(0), "offset": torch.tensor(0.5)}
    assert torch.equal(add_learned_guidance(lambda x, t, y: -x, x, t, x, target, **settings), target)
