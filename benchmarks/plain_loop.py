"""The paper's objective in an eager loop, written the ordinary way with PyTorch's own optimizers."""

import copy
from collections.abc import Callable

import torch
from peers import iter_memory_batches
from torch import nn

import isofm
from isofm.data import Dataset
from isofm.nets import Network


def create_plain_loop(
    net: Network, data: Dataset, batch_size: int, *, muon: bool, bfloat16: bool = False, device: str = "cpu"
) -> Callable[[], None]:
    """Returns a function that makes one update."""
    net.to(device, memory_format=torch.contiguous_format)
    ema, batches = copy.deepcopy(net), iter_memory_batches(data, batch_size, device)
    # torch's Muon takes only matrices, so it steps flat views of the kernels.
    flat = {weight: weight.detach().flatten(1) for weight in net.get_muon_parameters()} if muon else {}
    optimizers = [torch.optim.AdamW([weight for weight in net.parameters() if weight not in flat], 1e-3)]
    if muon:
        optimizers.append(torch.optim.Muon(list(flat.values()), 0.01, weight_decay=0))

    def run_update() -> None:
        x1, y = next(batches)
        x1 = x1.contiguous()
        x0, t = torch.randn_like(x1), torch.randn(len(x1), device=device).sigmoid()
        y = y.where(torch.rand_like(t) >= 0.1, len(data.schema.classes))
        x = torch.lerp(x0, x1, t[:, None, None, None])
        with torch.autocast(device, torch.bfloat16, bfloat16):
            v, penalty = isofm.isokinetic(net, x, t, condition={"label": y}, strength=4)
        net.zero_grad()
        ((v - (x1 - x0)).square().mean() + penalty).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        for weight, matrix in flat.items():
            matrix.grad = weight.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
        with torch.no_grad():
            for ema_weight, weight in zip(ema.parameters(), net.parameters(), strict=True):
                ema_weight.lerp_(weight, 0.001)

    return run_update
