"""`isofm.train` with a custom module, `init`, compilation and gradient accumulation."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from isofm import IsofmError, load


def test_the_global_rng_state_is_unchanged(train, create_net):
    def draw_after(function):
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        function()
        return torch.rand(()).item(), np.random.rand(), random.random()

    net = create_net()
    assert draw_after(lambda: train(net=net, updates=2)) == draw_after(lambda: None)


def test_init_starts_from_the_model_of_another_run(run, other_run, create_net):
    parent = other_run.train(net=create_net())
    child = run.train(net=create_net(), init=other_run.path, seed=1, learning_rate=1e-12)
    torch.testing.assert_close(list(child.net.parameters()), list(parent.net.parameters()))


def test_init_rejects_a_model_of_another_shape(train, data, interrupted_run):
    with pytest.raises(IsofmError, match=r"`init=.*\(3,\).*\(2,\)"):
        train(data | {"data": data["data"][:, :2]}, init=interrupted_run.path)


def test_a_compiled_module_loads_uncompiled(run, create_module):
    compiled = torch.compile(create_module(), backend="aot_eager")
    samples = run.train(net=compiled, recipe="fm", updates=3).sample(3, seed=0)
    np.testing.assert_array_equal(
        load(run.path, net=create_module(), device="cpu").sample(3, seed=0), samples
    )


def test_a_compiled_run_loads_uncompiled_and_matches_an_eager_run(run, train, monkeypatch):
    compile_in_place = nn.Module.compile
    monkeypatch.setattr(nn.Module, "compile", lambda self, **_: compile_in_place(self, backend="aot_eager"))
    run.train(compile=True, recipe="fm", updates=3)
    samples = load(run.path, device="cpu").sample(3, seed=0)
    np.testing.assert_allclose(samples, train(recipe="fm", updates=3).sample(3, seed=0), atol=1e-4)


def test_gradient_accumulation_trains_the_same_model(train):
    expected, actual = (
        train(accumulate=count, share=1, learned_guidance=1).sample(8, seed=0) for count in (1, 4)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_module_with_the_wrong_signature_is_rejected(train, data, create_module):
    with pytest.raises(IsofmError, match=r"forward\(x, t\).*'label'"):
        train(data["data"], net=create_module())
    with pytest.raises(IsofmError, match=r"forward\(x, t, label, condition\).*unconditional"):
        train(data | {"condition": data["data"]}, net=create_module())


def test_a_float64_or_frozen_module_is_rejected(train, create_module):
    with pytest.raises(IsofmError, match="float64"):
        train(net=create_module().double())
    with pytest.raises(IsofmError, match="no weights to train"):
        train(net=create_module().requires_grad_(False))
