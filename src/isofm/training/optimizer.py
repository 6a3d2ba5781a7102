"""Gradient clipping, then Muon for hidden matrices and AdamW for the other parameters.

A non-finite gradient changes nothing. That is decided on the device, without host synchronization.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from isofm.training.config import Config
from isofm.utils.devices import supports_bfloat16
from isofm.utils.torch_private import foreach_div_, foreach_mul_, foreach_sub_

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
ADAMW_LR_RATIO = 0.3  # of Muon's learning rate, for the parameters that Muon does not suit


@dataclass(frozen=True)
class OptimizerSettings:
    muon_lr: float
    """0 gives every parameter to AdamW."""
    adamw_lr: float
    momentum: float = 0.95
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0
    clip: float = 1.0

    @classmethod
    def from_config(cls, config: Config) -> Self:
        lr, uses_muon = config.learning_rate, config.optimizer == "muon"
        return cls(
            muon_lr=lr if uses_muon else 0,
            adamw_lr=lr * ADAMW_LR_RATIO if uses_muon else lr,
            betas=(0.9, 0.99 if uses_muon else 0.999),
            weight_decay=config.weight_decay,
            clip=config.clip,
        )


def orthogonalize(matrices: Tensor) -> Tensor:
    """Push the singular values of each (rows, columns) matrix towards one (Jordan et al., 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    """Muon for weights of one shape.

    Unlike `torch.optim.Muon` it accepts convolution kernels, multiplies all its matrices in one batch, and
    works in float32 on hardware that would have to emulate bfloat16.
    """

    def __init__(self, weights: list[Tensor], settings: OptimizerSettings) -> None:
        self.weights, self.settings = weights, settings
        self.dtype = torch.bfloat16 if supports_bfloat16(weights[0].device) else torch.float32
        self.momentum = torch.zeros_like(self._stack(weights))

    def step(self, gradients: list[Tensor], lr: Tensor, is_finite: Tensor) -> None:
        beta, weight_decay = self.settings.momentum, self.settings.weight_decay
        stacked = self._stack(gradients).nan_to_num_(0, 0, 0)
        self.momentum.lerp_(stacked, is_finite * (1 - beta))
        _, rows, columns = stacked.shape
        directions = orthogonalize(stacked.lerp_(self.momentum, beta).to(self.dtype))
        steps = stacked.copy_(directions).mul_(is_finite * (lr * max(1, rows / columns) ** 0.5).float())
        if weight_decay:
            foreach_mul_(self.weights, 1 - is_finite * (lr * weight_decay).float())
        channels_last = [weight.movedim(1, -1) for weight in self.weights]
        foreach_sub_(channels_last, steps.view(-1, *channels_last[0].shape).unbind())

    @staticmethod
    def _stack(tensors: list[Tensor]) -> Tensor:
        # Input channels go last, as they are in memory, so this is one contiguous copy.
        return torch.stack([tensor.detach().movedim(1, -1).flatten(1) for tensor in tensors])


class Optimizer:
    """Updates the trainable parameters of `net`: `muon_parameters` with Muon, and the others with AdamW."""

    def __init__(self, net: nn.Module, muon_parameters: list[Tensor], settings: OptimizerSettings) -> None:
        self.settings = settings
        self.names: dict[Tensor, str] = {p: name for name, p in net.named_parameters() if p.requires_grad}
        by_shape = defaultdict(list)
        # Under weight_norm or spectral_norm, a layer's weight is computed from other parameters.
        for weight in filter(self.names.__contains__, muon_parameters):
            by_shape[weight.shape].append(weight)
        self.muons = [Muon(weights, settings) for weights in by_shape.values()]
        excluded = set(muon_parameters)
        self.adamw_parameters = [weight for weight in self.names if weight not in excluded]
        self.exp_avgs = [torch.zeros_like(weight) for weight in self.adamw_parameters]
        self.exp_avg_sqs = [torch.zeros_like(weight) for weight in self.adamw_parameters]
        self.step_count = torch.zeros((), device=next(iter(self.names)).device)

    @torch.no_grad()
    def step(self, lr_multiplier: Tensor) -> Tensor:
        """Update the parameters and clear their gradients. Returns 1, or 0 if the update was skipped."""
        settings = self.settings
        gradients = {p: torch.zeros_like(p) if p.grad is None else p.grad for p in self.names}
        norm = nn.utils.get_total_norm(gradients.values())
        is_finite = norm.isfinite().float()
        foreach_div_(list(gradients.values()), (norm / settings.clip).clamp(min=1))
        for muon in self.muons:
            muon.step([gradients[p] for p in muon.weights], lr_multiplier * settings.muon_lr, is_finite)
        # Apple's fused kernel may ignore `found_inf`, so there the host must decide.
        if is_finite.device.type != "mps" or is_finite:
            adamw(
                self.adamw_parameters,
                [gradients[weight] for weight in self.adamw_parameters],
                self.exp_avgs,
                self.exp_avg_sqs,
                [],
                list(self.step_count.repeat(len(self.adamw_parameters)).unbind()),
                fused=True,
                found_inf=1 - is_finite,
                lr=lr_multiplier * settings.adamw_lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                weight_decay=settings.weight_decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        self.step_count += is_finite
        for weight in self.names:
            weight.grad = None
        return is_finite

    def state_dict(self) -> dict[str, Tensor]:
        """The live state by parameter name. `migrate_checkpoint` relies on this order."""
        state = {"step": self.step_count}
        groups: list[tuple[str, list[Tensor], list[Tensor]]] = [
            ("exp_avg", self.adamw_parameters, self.exp_avgs),
            ("exp_avg_sq", self.adamw_parameters, self.exp_avg_sqs),
            *(("momentum", muon.weights, list(muon.momentum)) for muon in self.muons),
        ]
        for key, weights, tensors in groups:
            state |= {f"{self.names[p]}.{key}": tensor for p, tensor in zip(weights, tensors, strict=True)}
        return state
