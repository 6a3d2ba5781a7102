"""Distill a diffusion model to one step in a loop of your own, without data.

python examples/distill_loop.py
"""

import argparse
import copy

import torch
from torch import Tensor, nn

import isofm

SCHEDULE = isofm.NoiseSchedule.from_betas(torch.linspace(1e-4, 0.02, 1000), predicts="v")
START_TIME, BATCH_SIZE = 0.3, 256


class Denoiser(nn.Module):
    """Stands in for your model: a function of x and an integer timestep."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 64),
            nn.SiLU(),
            nn.Linear(64, 64),
            nn.SiLU(),
            nn.Linear(64, 64),
            nn.SiLU(),
            nn.Linear(64, 2),
        )

    def forward(self, x: Tensor, timesteps: Tensor) -> Tensor:
        return self.layers(torch.cat([x, timesteps[:, None] / 250], 1))


def train_teacher(updates: int) -> Denoiser:
    """Ordinary diffusion training, on the unit circle."""
    model, levels = Denoiser(), torch.tensor(SCHEDULE.alphas_cumprod)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(updates):
        data = nn.functional.normalize(torch.randn(BATCH_SIZE, 2))
        noise, timesteps = torch.randn_like(data), (1000 * torch.rand(BATCH_SIZE) ** 2).long()
        a, s = levels[timesteps, None].sqrt(), (1 - levels[timesteps, None]).sqrt()
        optimizer.zero_grad()
        (model(a * data + s * noise, timesteps) - (a * noise - s * data)).square().mean().backward()
        optimizer.step()
    return model


def generate(model: Denoiser, count: int) -> Tensor:
    """One Euler step from START_TIME to the data."""
    x = (1 - START_TIME) * torch.randn(count, 2)
    return x + (1 - START_TIME) * isofm.as_velocity(model, SCHEDULE)(x, torch.full((count,), START_TIME))


def distill(teacher: Denoiser, updates: int) -> Denoiser:
    student, critic = copy.deepcopy(teacher), copy.deepcopy(teacher)
    # The critic must keep up with the student, so it learns faster.
    groups = [{"params": student.parameters(), "lr": 2e-4}, {"params": critic.parameters(), "lr": 2e-3}]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.99))
    for _ in range(updates):
        samples = generate(student, BATCH_SIZE)
        losses = isofm.distribution_matching_loss(
            samples,
            isofm.as_velocity(teacher, SCHEDULE),
            isofm.as_velocity(critic, SCHEDULE),
            t=torch.empty(BATCH_SIZE).uniform_(0.2, 0.9),
            noise=torch.randn_like(samples),
        )
        optimizer.zero_grad()
        (losses.student + losses.critic).backward()
        optimizer.step()
    return student


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=800)
    updates = parser.parse_args(arguments).updates
    torch.manual_seed(0)
    teacher = train_teacher(updates)
    print(f"{'distance to the circle':28}{1:>8}")
    for name, model in {"teacher": teacher, "student": distill(teacher, updates)}.items():
        print(f"{name:28}{(generate(model, 4000).norm(dim=1) - 1).abs().mean():8.3f}")


if __name__ == "__main__":
    main()
