import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from isofm import isokinetic

accelerate = pytest.importorskip("accelerate")


class Net(nn.Sequential):
    def forward(self, x, t):
        return super().forward(x + t[:, None])


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_mixed_precision_and_accumulation_match_manual_loop(accelerator):
    def compute_loss(velocity, seed):
        torch.manual_seed(seed)
        x0, x1, t = torch.randn(16, 3), torch.randn(16, 3), torch.rand(16)
        v, penalty = isokinetic(velocity, x0.lerp(x1, t[:, None]), t)
        return mse_loss(v.float(), x1 - x0) + penalty

    reference = Net(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    net = copy.deepcopy(reference)
    net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
    for seed in range(4):
        with accelerator.accumulate(net):
            accelerator.backward(compute_loss(net, seed))
            optimizer.step()
            optimizer.zero_grad()

    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for seeds in ((0, 1), (2, 3)):
        for seed in seeds:
            with torch.autocast("cpu", torch.bfloat16):
                scaled_loss = compute_loss(reference, seed) / 2
            scaled_loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    assert net[1].num_batches_tracked == 4
    assert_close(net.state_dict(), reference.state_dict(), atol=2e-3, rtol=0)
