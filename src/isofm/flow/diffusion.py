"""Any diffusion or flow model as a velocity with noise at t = 0.

A diffusion model sees x_k = a_k x1 + s_k x0 at timestep k, with a^2 + s^2 = 1. Dividing by a + s puts that on
the straight path, at t = a / (a + s). Euler steps of the resulting velocity are exactly DDIM steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from isofm.flow.convention import Convention
from isofm.flow.velocity import Condition, Velocity, broadcast_rows, evaluate_velocity, promote_to_float32
from isofm.utils.errors import IsofmError, format_names

Prediction = Literal["noise", "v", "data"]
PREDICTION_TYPES: dict[str, Prediction] = {"epsilon": "noise", "v_prediction": "v", "sample": "data"}


@dataclass(frozen=True)
class NoiseSchedule:
    """A diffusion model's schedule and prediction target. The model takes integer timesteps.

    Attributes:
        alphas_cumprod: a_k^2 for each timestep k, decreasing.
        predicts: "noise" for x0, "v" for a x0 - s x1, or "data" for x1.
        clip: If given, the predicted data is clamped to [-clip, clip].
    """

    alphas_cumprod: tuple[float, ...]
    predicts: Prediction = "noise"
    clip: float | None = None

    def __post_init__(self) -> None:
        levels = torch.tensor(self.alphas_cumprod, dtype=torch.float64, device="cpu")
        if len(levels) < 2 or not (levels[0] < 1 and levels[-1] >= 0 and (levels.diff() <= 0).all()):
            raise IsofmError("alphas_cumprod must be two or more decreasing values in [0, 1).")
        if self.predicts not in PREDICTION_TYPES.values():
            raise IsofmError(f'predicts must be "noise", "v" or "data"; got {self.predicts!r}.')

    @classmethod
    def from_betas(cls, betas: Sequence[float] | Tensor, predicts: Prediction = "noise") -> Self:
        return cls(tuple((1 - torch.as_tensor(betas, dtype=torch.float64)).cumprod(0).tolist()), predicts)

    def get_times(self) -> Tensor:
        """The time t of each timestep k, in float64: decreasing from near 1 to near 0."""
        levels = torch.tensor(self.alphas_cumprod, dtype=torch.float64, device="cpu")
        return levels.sqrt() / (levels.sqrt() + (1 - levels).sqrt())


def get_convention(source: Any) -> Convention | NoiseSchedule:
    """The convention of a diffusers scheduler. A `Convention` or `NoiseSchedule` is returned unchanged."""
    if isinstance(source, Convention | NoiseSchedule):
        return source
    name, config = type(source).__name__, getattr(source, "config", {})
    if name.startswith("FlowMatch") and not config.get("invert_sigmas"):
        return Convention(noise_at=1, time_scale=config["num_train_timesteps"])
    is_discrete = config.get("timestep_type", "discrete") == "discrete" and not config.get("use_flow_sigmas")
    if not (hasattr(source, "alphas_cumprod") and is_discrete):
        raise IsofmError(
            f"Cannot convert the scheduler {name}: it has no discrete betas, and is not a flow's."
        )
    prediction = config.get("prediction_type", "epsilon")
    if prediction not in PREDICTION_TYPES:
        raise IsofmError(
            f"Cannot convert {name} with prediction_type {prediction!r}. "
            f"The supported types are {format_names(list(PREDICTION_TYPES))}."
        )
    clip = config.get("clip_sample_range", 1.0) if config.get("clip_sample") else None
    return NoiseSchedule(tuple(source.alphas_cumprod.tolist()), PREDICTION_TYPES[prediction], clip)


def as_velocity(model: Velocity, convention: Any) -> Velocity:
    """Convert a model to the velocity dx/dt with noise at t = 0, which every function here takes by default.

        velocity = isofm.as_velocity(lambda x, k: unet(x, k).sample, scheduler)

    Args:
        model: A callable of (x, its own time), or of (x, its own time, condition).
        convention: A `Convention`, a `NoiseSchedule` or a diffusers scheduler.

    Returns:
        A callable of (x, t), or of (x, t, condition). Outside a schedule's range, t is clamped to it.
    """
    resolved = get_convention(convention)

    def evaluate(x: Tensor, t: Tensor, condition: Condition = None) -> Tensor:
        if isinstance(resolved, NoiseSchedule):
            return _evaluate_diffusion(model, resolved, x, t, condition)
        return resolved.to_velocity(evaluate_velocity(model, x, resolved.to_model_time(t), condition), x, t)

    return evaluate


def get_state_scale[Time: (float, Tensor)](t: Time) -> Time:
    """1 / (a + s) at time `t`: the ratio of x to a diffusion model's input x_k."""
    scale: Time = (t**2 + (1 - t) ** 2) ** 0.5
    return scale


def _evaluate_diffusion(
    model: Velocity, schedule: NoiseSchedule, x: Tensor, t: Tensor, condition: Condition
) -> Tensor:
    times = schedule.get_times().to(t)
    nearest_timesteps = (t[:, None] < (times[1:] + times[:-1]) / 2).sum(1)
    t = broadcast_rows(t.maximum(times[-1]).minimum(times[0]), x)
    scale = get_state_scale(t)
    output = promote_to_float32(
        evaluate_velocity(model, (x / scale).to(x.dtype), nearest_timesteps, condition)
    )
    match schedule.predicts:
        case "noise":
            v = (x - output) / t
        case "v":
            v = ((2 * t - 1) * x / scale - output) / scale
        case "data":
            v = (output - x) / (1 - t)
    if schedule.clip is None:
        return v
    return ((x + (1 - t) * v).clamp(-schedule.clip, schedule.clip) - x) / (1 - t)
