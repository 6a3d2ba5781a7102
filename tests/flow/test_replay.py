"""The penalty with dropout, buffers, compilation, checkpointing, autocast and DDP."""

import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from isofm import IsofmError, isokinetic, sample

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def compute_gradients(net, velocity, x, t, **settings):
    torch.manual_seed(1)
    net.zero_grad()
    v, penalty = isokinetic(velocity, x, t, **settings)
    (v.float().square().mean() + penalty).backward()
    return [penalty.detach(), *(p.grad for p in net.parameters() if p.grad is not None)]


@pytest.mark.parametrize("device", DEVICES)
def test_both_passes_use_same_random_numbers(device):
    def evaluate_random_constant(x, t):
        return dropout(torch.ones_like(x)) + torch.rand(()) + random.random() + np.random.rand()

    x, t = torch.randn(16, 8, device=device), torch.rand(16, device=device)
    assert isokinetic(evaluate_random_constant, x, t).penalty == 0


def test_labels_may_be_dropped_in_place(make_net):
    def velocity(x, t, y):
        y[torch.rand(len(y)) < 0.5] = 3
        return net.label(y) + 1

    net = make_net()
    _, penalty = isokinetic(velocity, torch.randn(32, 16), torch.rand(32), condition=torch.arange(32) % 3)
    penalty.backward()
    assert penalty == 0


def test_rng_state_advances_as_for_one_forward_pass(make_net):
    net, x, t = make_net(4, nn.Dropout()), torch.randn(8, 4), torch.rand(8)
    torch.manual_seed(1)
    plain = net(x, t), torch.rand(4)
    torch.manual_seed(1)
    assert_close((isokinetic(net, x, t, generator=torch.Generator()).v, torch.rand(4)), plain, rtol=0, atol=0)


def test_each_call_samples_new_lookahead(make_net):
    net, x, t = make_net(), torch.randn(8, 4), torch.rand(8)
    assert isokinetic(net, x, t).penalty != isokinetic(net, x, t).penalty


class RunningScale(nn.Module):
    """Updates one buffer in place, which autograd then needs, and replaces another."""

    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Buffer(torch.ones(16)), nn.Buffer(torch.zeros(()))

    def forward(self, h):
        self.calls = self.calls + 1
        return h * self.scale.lerp_(h.detach().std(0), 0.1)


@pytest.mark.parametrize("as_method", [False, True])
def test_only_first_pass_updates_buffers(make_net, as_method):
    net = make_net(4, nn.BatchNorm1d(16), RunningScale())
    reference, x, t = copy.deepcopy(net), torch.randn(8, 4), torch.rand(8)
    running_mean = net.middle[0].running_mean
    reference(x, t)
    compute_gradients(net, net.forward if as_method else net, x, t)
    assert_close(net.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert net.middle[0].running_mean is running_mean


def test_compiled_network_matches_eager_gradients_and_buffers(make_net):
    net = make_net(4, nn.BatchNorm1d(16), nn.Dropout())
    reference, x, t = copy.deepcopy(net), torch.randn(8, 4), torch.rand(8)
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_close(
                compute_gradients(net, compiled, x, t), compute_gradients(reference, reference, x, t)
            )
    assert_close(net.state_dict(), reference.state_dict())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(make_net, reentrant):
    net, x, t = make_net(4, nn.Dropout()), torch.randn(8, 4, requires_grad=True), torch.rand(8)
    checkpointed = compute_gradients(net, lambda x, t: checkpoint(net, x, t, use_reentrant=reentrant), x, t)
    assert_close(checkpointed, compute_gradients(net, net, x, t))


def test_gradient_accumulation_matches_full_batch(make_net):
    net, x, t = make_net(), torch.randn(8, 4), torch.rand(8)
    first, second = (
        compute_gradients(net, net, *half, lookahead=0.2) for half in zip(x.chunk(2), t.chunk(2), strict=True)
    )
    full_batch = compute_gradients(net, net, x, t, lookahead=0.2)
    assert_close([(a + b) / 2 for a, b in zip(first, second, strict=True)], full_batch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strength", ["auto", 4.0])
def test_autocast_with_grad_scaler_matches_float32(make_net, device, dtype, strength):
    net, x, t = make_net().to(device), torch.randn(256, 4, device=device), torch.rand(256, device=device)
    exact = isokinetic(net, x, t, strength=strength, lookahead=0.3).penalty
    (expected,) = torch.autograd.grad(exact, net.first.weight)

    scaler, optimizer = torch.amp.GradScaler(device), torch.optim.SGD(net.parameters())
    with torch.autocast(device, dtype):
        sample(net, x)  # must not leave weights without gradients in autocast's cache
        v, penalty = isokinetic(net, x, t, strength=strength, lookahead=0.3)
    scaler.scale(penalty).backward()
    scaler.unscale_(optimizer)

    assert (v.dtype, penalty.dtype) == (dtype, torch.float32)
    # The automatic weight has an eighth power of a cosine, which amplifies the network's own rounding.
    assert_close(penalty, exact, rtol=0.04 if strength == "auto" else 0.02, atol=0)
    assert (net.first.weight.grad - expected).norm() < 0.2 * expected.norm()


def test_weights_first_used_by_the_lookahead_still_train_under_autocast():
    early, late, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.randn(4, 2)

    def evaluate_experts(x, t):
        return early(x) if t[0] < 0.5 else late(x)

    with torch.autocast("cpu", torch.bfloat16):
        penalty = sum(
            isokinetic(evaluate_experts, x, torch.full((4,), t), lookahead=0.2).penalty for t in (0.4, 0.6)
        )
    penalty.backward()
    assert late.weight.grad.any()


@pytest.mark.parametrize("strength", ["auto", 4.0])
def test_zero_initialized_network_trains_without_gradient_spike(make_net, strength):
    net = make_net()
    nn.init.zeros_(net.last.weight), nn.init.zeros_(net.last.bias)
    optimizer, norms, errors = torch.optim.Adam(net.parameters()), [], []
    for update in range(80):
        optimizer.param_groups[0]["lr"] = 1e-6 * 10 ** min(update / 5, 4.3)  # a warm-up keeps the output tiny
        x0, x1, t = torch.randn(64, 4), torch.randn(64, 4) * 0.2 + 1, torch.rand(64)
        v, penalty = isokinetic(net, x0.lerp(x1, t[:, None]), t, strength=strength)
        errors.append(mse_loss(v, x1 - x0))
        optimizer.zero_grad()
        (errors[-1] + penalty).backward()
        norms.append(nn.utils.get_total_norm([net.last.weight.grad, net.last.bias.grad]))
        optimizer.step()
    assert max(norms) < 10 * norms[0]
    assert errors[-1] < 0.4 * errors[0]


@pytest.mark.parametrize(("layer", "cause"), [(nn.Dropout(), "dropout"), (nn.BatchNorm1d(16), "BatchNorm")])
def test_row_subsampling_rejects_dropout_and_batch_norm(make_net, layer, cause):
    net, x, t = make_net(4, layer), torch.randn(8, 4), torch.rand(8)
    with pytest.raises(IsofmError, match=cause):
        isokinetic(net, x, t, share=0.5)
    assert isokinetic(net.eval(), x, t, share=0.5).penalty > 0


def test_ddp_ranks_stay_synchronized_when_p_iso_decisions_differ(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ddp_worker.py"), (tmp_path / "store").as_uri()]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
