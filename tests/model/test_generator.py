import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from isofm import IsofmError

RNG = np.random.default_rng(0)
LABELS = np.repeat(["cat", "dog", "eel"], [10, 30, 60])
VECTORS = {"data": RNG.normal(50, 10, (100, 3)), "labels": LABELS}
CONDITIONED = {"data": RNG.normal(size=(100, 3)), "condition": RNG.normal(5, 2, (100, 2))}
IMAGES = {"images": RNG.integers(256, size=(100, 8, 12, 3), dtype=np.uint8), "labels": LABELS}


class LinearVelocity(nn.Module):
    """v = (label + 1) t / 10, so that every solver's result is known."""

    def forward(self, x, t, label):
        return ((label + 1) * t / 10)[:, None].expand_as(x)


def sample_labels(generator, n, **options):
    return np.concatenate([batch.labels for batch in generator.batches(n, **options)])


@pytest.mark.parametrize(
    ("options", "times", "displacement"),
    [
        ({"steps": 2}, {}, 0.2 * 0.25),
        ({"steps": 2}, {2: (0, 0.2, 1)}, 0.2 * 0.2 * 0.8),
        ({"steps": 1}, {1: (0.1, 1)}, 0.2 * 0.1 * 0.9),
        ({"steps": 4}, {2: (0, 0.2, 1)}, 0.2 * 0.375),
        ({"steps": 1, "solver": "midpoint"}, {}, 0.2 * 0.5),
        ({"steps": 2, "guidance": 3}, {}, (0.4 + 3 * (0.2 - 0.4)) * 0.25),
    ],
)
def test_samples_match_the_analytic_solution_in_data_units(create_generator, options, times, displacement):
    generator = create_generator(VECTORS, "custom", LinearVelocity(), supports_guidance=True, times=times)
    data, noise = VECTORS["data"], generator.inputs(20, seed=0)[0].numpy()
    noise *= 1 - times.get(options["steps"], [0])[0]
    expected = np.clip(data.mean(0) + data.std(0) * (noise + displacement), 0, None)
    samples = generator.sample(20, label="dog", seed=0, **options)
    assert samples.dtype == np.float64
    np.testing.assert_allclose(samples, expected, atol=1e-4)


@pytest.mark.parametrize("guidance", [1, 2.5])
@pytest.mark.parametrize(
    ("options", "evaluations"),  # each is (t, h, offset of the evaluation point, step size)
    [
        ({"steps": 1}, [(0, 1, 0, 1)]),
        ({"steps": 2}, [(0, 0.2, 0, 0.2), (0.2, 0.8, 0, 0.8)]),
        ({"steps": 1, "solver": "midpoint"}, [(0, 0, 0, 0), (0.5, 0, 0.5, 1)]),
    ],
)
@torch.no_grad()
def test_flow_map_uses_jumps_with_euler_and_its_velocity_with_other_solvers(
    create_generator, options, evaluations, guidance
):
    generator = create_generator(VECTORS, jumps=True, std=0.2, supports_guidance=True, times={2: (0, 0.2, 1)})
    net = generator.net

    noise, condition = generator.inputs(5)
    x, u, ones = noise, 0, torch.ones(5)
    for t, h, offset, step_size in evaluations:
        unconditional, conditional = (
            net(x + offset * u, t * ones, inputs, h * ones)
            for inputs in ({"label": torch.full((5,), 3)}, condition)
        )
        u = unconditional + guidance * (conditional - unconditional)
        x = x + step_size * u
    actual = generator.create_sampler(guidance=guidance, **options)(noise, condition)
    torch.testing.assert_close(actual, x, rtol=1e-4, atol=1e-4)


@given(
    start=st.integers(0, 30), n=st.integers(1, 30), batch_size=st.integers(1, 40), seed=st.integers(0, 2**70)
)
def test_sample_depends_only_on_seed_and_index(create_generator, start, n, batch_size, seed):
    generator = create_generator(VECTORS)
    (expected,) = generator.batches(60, seed=seed)
    batches = list(generator.batches(n, seed=seed, start=start, batch_size=batch_size))
    rows = slice(start, start + n)
    np.testing.assert_array_equal(np.concatenate([batch.labels for batch in batches]), expected.labels[rows])
    np.testing.assert_allclose(
        np.concatenate([batch.examples for batch in batches]), expected.examples[rows], atol=1e-4
    )


def test_labels_default_to_the_class_proportions(create_generator):
    generator = create_generator(VECTORS)
    np.testing.assert_allclose(np.bincount(sample_labels(generator, 1000)), [100, 300, 600], atol=4)
    assert (sample_labels(generator, 50, seed=1) != sample_labels(generator, 50, seed=2)).any()
    assert sample_labels(generator, 3, label="dog").tolist() == [1, 1, 1]
    assert sample_labels(generator, 3, label=["eel", "cat", "eel"], batch_size=2).tolist() == [2, 0, 2]
    assert sample_labels(generator, 2, label=torch.tensor([1, 0])).tolist() == [1, 0]


def test_class_without_examples_is_never_sampled(create_generator):
    generator = create_generator({"data": VECTORS["data"][:2], "labels": [1, 3], "classes": list("abcde")})
    assert set(sample_labels(generator, 200)) == {1, 3}


def test_condition_is_broadcast_or_per_sample(create_generator):
    generator = create_generator(CONDITIONED)
    per_sample = generator.sample(3, condition=torch.tensor([[1.0, 2], [9, 9], [1, 2]]), seed=0, batch_size=2)
    broadcast = generator.sample(3, condition=[1, 2], seed=0)
    np.testing.assert_allclose(per_sample[[0, 2]], broadcast[[0, 2]], atol=1e-6)
    assert np.abs(per_sample[1] - broadcast[1]).max() > 1e-4


def test_batches_are_lazy_and_leave_autograd_enabled(create_generator):
    batches = create_generator(VECTORS).batches(10**12, label="cat", batch_size=5)
    assert len(next(batches)) == 5
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def test_bfloat16_images_are_close_to_float32_ones(create_generator):
    generator = create_generator(IMAGES, "unet-tiny")
    generator.bfloat16 = True
    bfloat16_samples = generator.sample(4, seed=0)
    generator.bfloat16 = False
    assert (bfloat16_samples.shape, bfloat16_samples.dtype) == ((4, 8, 12, 3), np.uint8)
    assert np.abs(bfloat16_samples.astype(int) - generator.sample(4, seed=0)).max() <= 2


def test_nfe_counts_network_input_rows(create_generator):
    generator, rows = create_generator(VECTORS, supports_guidance=True), []
    generator.net.register_forward_hook(lambda net, inputs, v: rows.append(len(v)))
    generator.sample(1, steps=3, guidance=2, solver="heun")
    assert sum(rows) == generator.nfe(3, 2, "heun") == 12


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (VECTORS, {"n": 0}, "`n` must be an integer of at least 1, got 0"),
        (VECTORS, {"n": 2.5}, "`n` must be an integer"),
        (VECTORS, {"steps": 0}, "`steps` must be"),
        (VECTORS, {"seed": -1}, "`seed` must be"),
        (VECTORS, {"batch_size": 0}, "`batch_size` must be"),
        (VECTORS, {"solver": "rk4"}, "'rk4'.*euler"),
        (VECTORS, {"label": "fox"}, "'fox'.*'cat', 'dog', 'eel'"),
        (VECTORS, {"label": ["cat", "dog", "eel"]}, "3 labels for 4 samples"),
        (VECTORS, {"guidance": 2}, "`label_dropout`"),
        (VECTORS, {"guidance": float("nan")}, "finite"),
        (VECTORS, {"condition": [1]}, "without a continuous condition"),
        (CONDITIONED, {}, "needs a condition of 2 numbers"),
        (CONDITIONED, {"condition": [1, 2], "label": 0}, "without labels"),
        (CONDITIONED, {"condition": [1, 2, 3, 4]}, r"rows of 2 numbers.*\(4,\)"),
        (CONDITIONED, {"condition": np.ones((3, 2))}, "3 conditions for 4 samples"),
        (CONDITIONED, {"condition": [1, np.inf]}, "NaN or infinity"),
    ],
)
def test_invalid_arguments_raise_before_the_first_batch(create_generator, arrays, options, message):
    with pytest.raises(IsofmError, match=message):
        create_generator(arrays).batches(**{"n": 4} | options)


def test_nan_is_not_decoded_into_black_images(create_generator):
    generator = create_generator(IMAGES)
    nn.init.constant_(next(generator.net.parameters()), torch.nan)
    with pytest.raises(IsofmError, match="not finite"):
        generator.sample(2)


def test_jump_length_requires_a_flow_map(create_generator):
    with pytest.raises(IsofmError, match="flow map"):
        create_generator(VECTORS).velocity(h=torch.ones(1))
