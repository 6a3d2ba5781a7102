"""The exponential moving average (EMA) of a network's weights."""

import torch
from torch import Tensor

from isofm.nets import Network
from isofm.utils.torch_private import foreach_add_, foreach_mul_, foreach_sub


class EMA:
    def __init__(self, net: Network) -> None:
        self.net = net.clone().requires_grad_(False).eval()
        self._trained: list[Tensor] = [weight for weight in net.parameters() if weight.requires_grad]
        pairs = zip(net.parameters(), self.net.parameters(), strict=True)
        self._averaged: list[Tensor] = [averaged for trained, averaged in pairs if trained.requires_grad]
        self._buffers = list(zip(net.buffers(), self.net.buffers(), strict=True))

    @torch.no_grad()
    def update(self, weight: Tensor, is_finite: Tensor) -> None:
        """Move `weight` = 1 - decay of the way to the trained weights, and copy the buffers.

        If `is_finite` is 0, the average is unchanged and the trained network's buffers are rolled back.
        """
        differences = foreach_sub(self._trained, self._averaged)
        foreach_mul_(differences, is_finite * weight.float())
        foreach_add_(self._averaged, differences)
        for trained, averaged in self._buffers:
            trained.copy_(averaged.copy_(trained.where(is_finite.bool(), averaged)))
