"""One of two processes that train a network with buffers under DDP, each drawing its own p_iso gate."""

import copy
import sys
from datetime import timedelta

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from isofm import isokinetic


class Net(nn.Sequential):
    def forward(self, x, t):
        return super().forward(x + t[:, None])


def gather_from_ranks(value):
    values = [torch.empty_like(value) for _ in range(2)]
    distributed.all_gather(values, value)
    return torch.stack(values)


def check_ddp_gradients(rank, use_closure):
    torch.manual_seed(rank)
    ddp = DistributedDataParallel(Net(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)))
    reference, gates = copy.deepcopy(ddp.module), []
    for _ in range(8):
        x, t = torch.randn(6, 3), torch.rand(6)
        for buffer in reference.buffers():  # as DDP does before each plain forward pass
            distributed.broadcast(buffer, 0)
        state = torch.get_rng_state()
        for velocity in (reference, (lambda x, t: ddp(x, t)) if use_closure else ddp):
            torch.set_rng_state(state)
            v, penalty = isokinetic(velocity, x, t, p_iso=0.5)
            (v.square().mean() + penalty).backward()
        gates.append(float(penalty > 0))

        assert_close(ddp.module[0].weight.grad, gather_from_ranks(reference[0].weight.grad).mean(0))
        if not use_closure:
            assert_close(ddp.module.state_dict(), reference.state_dict())
    assert not torch.equal(*gather_from_ranks(torch.tensor(gates)))


if __name__ == "__main__":
    init_method, rank = sys.argv[1], int(sys.argv[2])
    distributed.init_process_group("gloo", init_method, timedelta(seconds=90), world_size=2, rank=rank)
    check_ddp_gradients(rank, use_closure=False)
    check_ddp_gradients(rank, use_closure=True)
    distributed.barrier()  # or a gloo thread may still hold a tensor when Python exits, which aborts it
    distributed.destroy_process_group()
