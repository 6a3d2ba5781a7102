"""One stage's learning-rate schedule (an `lr_scheduler` in torch's terms) and EMA decay schedule."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """`update` counts from the start of the stage, and `progress` is its completed fraction."""

    is_cosine: bool = False
    warmup_updates: int = 50
    decay_fraction: float = 0.6
    ema_decay: float | None = None
    ema_fraction: float = 0.02

    def get_lr_multiplier(self, update: int, progress: float) -> float:
        """The learning rate as a fraction of its peak."""
        if self.is_cosine:
            return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))
        return min(1, (update + 1) / self.warmup_updates, (1 - progress) / self.decay_fraction + 0.02)

    def get_ema_decay(self, update: int) -> float:
        """Without a fixed `ema_decay`, the EMA spans `ema_fraction` of the updates so far."""
        return 1 - 1 / (1 + self.ema_fraction * update) if self.ema_decay is None else self.ema_decay
