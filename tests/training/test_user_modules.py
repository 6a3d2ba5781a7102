"""A user's module with reparametrized or lazy layers."""

import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from isofm import IsofmError, load

LAYERS = {
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(32, 32)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(32, 32)),
    "weight_norm_hook": lambda: nn.utils.weight_norm(nn.Linear(32, 32)),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(nn.Linear(32, 32)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(32, 32), "weight", 0.5),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d()),
}


class HiddenLayerModule(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.Sequential(nn.Linear(5, 32), LAYERS[kind](), nn.Tanh(), nn.Linear(32, 3))

    def forward(self, x, t, label):
        return self.layers(torch.cat([x, t[:, None], label[:, None]], 1))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", LAYERS)
def test_the_module_trains_resumes_and_loads(run, other_run, patch_updates, kind):
    expected = other_run.train(net=HiddenLayerModule(kind), strength=1)
    hidden_moments = [
        tensor
        for name, tensor in other_run.read_last_checkpoint().tensors.items()
        if name.startswith("flow.optimizer.module.layers.1.") and "weight" in name
    ]
    assert hidden_moments and all(tensor.any() for tensor in hidden_moments)

    patch_updates([2], lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.train(net=HiddenLayerModule(kind), strength=1)
    run.train(net=HiddenLayerModule(kind))
    assert run.read_model_bytes() == other_run.read_model_bytes()
    loaded = load(run.path, net=HiddenLayerModule(kind), device="cpu")
    for steps in (1, 16):
        np.testing.assert_array_equal(*(each.sample(3, steps=steps, seed=0) for each in (loaded, expected)))


class LazyConditionedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(3)

    def forward(self, x, t, label, condition, image):
        return self.layer(torch.cat([x, condition, image.flatten(1)], 1))


def test_lazy_layers_are_sized_for_the_conditions(train, data):
    conditions = {"condition": data["data"][:, :2], "condition_images": np.ones((40, 4, 4, 1), np.uint8)}
    module = LazyConditionedModule()
    train(data | conditions, net=module)
    assert module.layer.in_features == 3 + 2 + 16


def test_an_unused_lazy_layer_is_named(train):
    module = HiddenLayerModule("lazy")
    module.unused = nn.LazyLinear(2)
    with pytest.raises(IsofmError, match=r"'unused\.weight'"):
        train(net=module)
