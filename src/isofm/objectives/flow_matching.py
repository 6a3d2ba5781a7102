"""Flow matching, with the isokinetic penalty, learned guidance and flow-map jumps as options."""

import random
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from isofm.conditions import Conditions
from isofm.flow.flowmap import compute_map_error, sample_jump_lengths
from isofm.flow.guidance import add_learned_guidance
from isofm.flow.penalty import Strength, compute_row_penalties, is_penalized
from isofm.flow.replay import RNGState, replay_rng_state
from isofm.flow.velocity import broadcast_rows
from isofm.nets import Network
from isofm.objectives.base import Batch, Objective, bind_precision


@dataclass(frozen=True)
class FlowMatchingSettings:
    """The fields of `isofm.Config` with the same names."""

    strength: Strength
    alpha: float
    squared: bool
    p_iso: float
    share: float
    learned_guidance: float
    flow_map: bool
    precision: str


class FlowMatching(Objective):
    """Its phase is 1 on updates that are penalized, and 0 on the others."""

    def __init__(self, net: Network, null: Conditions, settings: FlowMatchingSettings) -> None:
        super().__init__()
        self.net, self.null, self.settings = net, null, settings

    def get_phase(self, seed: int) -> int:
        return is_penalized(self.settings.strength, self.settings.p_iso, random.Random(seed).random)

    def forward(self, batch: Batch, progress: Tensor, phase: int) -> dict[str, Tensor]:
        settings, (x0, x1, t, eps, uniform, condition, mask) = self.settings, batch
        x, target = torch.lerp(x0, x1, broadcast_rows(t, x0)), x1 - x0
        h = sample_jump_lengths(t, uniform) if settings.flow_map else None
        rng_state = RNGState(x.device) if self.net.is_stochastic else None
        v = self._evaluate(x, t, h, condition)

        def reevaluate(x: Tensor, t: Tensor, condition: Conditions) -> Tensor:
            with replay_rng_state(self.net, rng_state) if rng_state else nullcontext():
                return self._evaluate(x, t, None, condition)

        # Guidance and the penalty apply to the instantaneous velocity, so rows that jump have neither.
        is_instantaneous = torch.ones_like(t) if h is None else (h == 0).float()
        if settings.learned_guidance > 1:
            target = add_learned_guidance(
                reevaluate,
                x,
                t,
                v,
                target,
                scale=settings.learned_guidance,
                null=self.null,
                offset=uniform[-1],
                ramp=(5 * progress - 0.5).clamp(0, 1),  # both velocities need some training first
                eligible=is_instantaneous,
            )

        target = target.where(mask, v.detach())  # padding has no error
        penalty = x.new_zeros(())
        if phase:
            penalties = compute_row_penalties(
                reevaluate,
                x,
                t,
                v,
                eps,
                condition=condition,
                strength=settings.strength,
                alpha=settings.alpha,
                squared=settings.squared,
                share=settings.share,
                offset=uniform[0],
            )
            penalty = (is_instantaneous * penalties).mean()
        if h is None:
            return {"flow": (v - target).square().mean(), "penalty": penalty}
        return {"flow": compute_map_error(self._evaluate, x, t, h, v, target, condition), "penalty": penalty}

    def _evaluate(self, x: Tensor, t: Tensor, h: Tensor | None, condition: Conditions) -> Tensor:
        net = self.net if h is None else partial(self.net, h=h)
        return bind_precision(net, self.settings.precision)(x, t, condition)
