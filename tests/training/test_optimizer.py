import copy

import pytest
import torch
from torch import nn

from isofm.nets import Network
from isofm.nets.adapter import ModuleAdapter
from isofm.training.config import load_config
from isofm.training.ema import EMA
from isofm.training.optimizer import OptimizerSettings
from isofm.training.state import TrainState

ONE = torch.ones(())


def create_optimizer(module, **settings):
    """The optimizer that training builds for `module` from these settings."""
    net = Network()
    net.module = module
    return TrainState(net, OptimizerSettings.from_config(load_config(**settings))).optimizer


def compute_weight_changes(net, create_reference, **settings):
    """The change of the weights over five steps on the same gradients: by our optimizer, and by torch's."""
    initial, reference_net = copy.deepcopy(net), copy.deepcopy(net)
    optimizer = create_optimizer(net, learning_rate=0.01, weight_decay=0.1, **settings)
    reference = create_reference(reference_net.parameters(), 0.01, weight_decay=0.1)
    for _ in range(5):
        for weight, reference_weight in zip(net.parameters(), reference_net.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            reference_weight.grad = weight.grad.clone()
        nn.utils.clip_grad_norm_(reference_net.parameters(), settings["clip"])
        optimizer.step(ONE)
        reference.step()
    flatten = nn.utils.parameters_to_vector
    return [flatten(each.parameters()) - flatten(initial.parameters()) for each in (net, reference_net)]


@pytest.mark.parametrize("clip", [0.5, 1e6])
def test_adamw_matches_torch(clip):
    net = nn.Linear(40, 33)
    actual, expected = compute_weight_changes(net, torch.optim.AdamW, optimizer="adamw", clip=clip)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(32, 64), (96, 32)])
def test_muon_matches_torch(shape):
    net = nn.ModuleList(nn.Linear(*shape, bias=False) for _ in range(2))
    actual, expected = compute_weight_changes(net, torch.optim.Muon, optimizer="muon", clip=1)
    assert (actual - expected).norm() < 0.03 * expected.norm()  # torch's computes in bfloat16


def test_muon_treats_a_kernel_as_its_flattened_matrix(monkeypatch):
    monkeypatch.setattr("isofm.training.optimizer.supports_bfloat16", lambda device: False)
    conv, linear = nn.Conv2d(32, 32, 3, bias=False), nn.Linear(288, 32, bias=False)
    linear.weight.data = conv.weight.data.flatten(1).clone()
    conv.weight.grad = torch.randn_like(conv.weight)
    linear.weight.grad = conv.weight.grad.flatten(1).clone()
    for net in (conv.to(memory_format=torch.channels_last), linear):
        create_optimizer(net, optimizer="muon").step(ONE)
    torch.testing.assert_close(conv.weight.flatten(1), linear.weight)


def test_ema_weights_of_one_over_n_give_the_arithmetic_mean():
    net, values = nn.Linear(2, 2), torch.randn(5, 2, 2)
    ema = EMA(ModuleAdapter(net))
    for count, value in enumerate(values, 1):
        net.weight.data.copy_(value)
        ema.update(ONE / count, ONE)
    torch.testing.assert_close(ema.net.module.weight, values.mean(0))
