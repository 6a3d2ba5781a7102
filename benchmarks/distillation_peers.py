"""DMD2 (Yin et al., 2024) and consistency distillation (Song et al., 2023), written from their papers.

Both use the teacher's U-Net and the real images, and start from sigma = (1 - t) / t near 2.5, which is
better at these budgets than the papers' 80.
"""

import copy
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DDIMPipeline
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import isofm
from isofm.flow.diffusion import get_state_scale
from isofm.utils.devices import select_device

BATCH_SIZE, START_TIME = 16, 0.29
CRITIC_UPDATES, GAN_WEIGHT, CONSISTENCY_STEPS, EMA_DECAY = 5, 3e-3, 18, 0.95


class Denoiser(nn.Module):
    """Predicts the data from x at time t."""

    def __init__(self, teacher: str) -> None:
        super().__init__()
        pipeline = DDIMPipeline.from_pretrained(teacher)
        self.unet, self.scheduler = pipeline.unet, pipeline.scheduler

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        velocity = isofm.as_velocity(lambda x, k: self.unet(x, k).sample, self.scheduler)
        return x + (1 - t[:, None, None, None]) * velocity(x, t)

    def generate(self, noise: Tensor) -> Tensor:
        return self(get_state_scale(START_TIME) * noise, noise.new_full(noise.shape[:1], START_TIME))


def add_noise(images: Tensor, t: Tensor) -> Tensor:
    return torch.lerp(torch.randn_like(images), images, t[:, None, None, None])


def create_dmd2(student: Denoiser, teacher: Denoiser, rate: float) -> Callable[[Tensor, int], Tensor | None]:
    """Updates the critic and its discriminator head, and returns the student's loss on every fifth call."""
    critic, bottleneck, width = copy.deepcopy(student), [], student.unet.config.block_out_channels[-1]
    critic.unet.mid_block.register_forward_hook(lambda layer, inputs, output: bottleneck.append(output))
    layers = nn.Conv2d(width, width, 3, 2), nn.GroupNorm(8, width), nn.SiLU(), nn.AdaptiveAvgPool2d(1)
    head = nn.Sequential(*layers, nn.Conv2d(width, 1, 1)).to(student.unet.device)
    optimizer = torch.optim.AdamW([*critic.parameters(), *head.parameters()], rate)

    def compute_loss(real: Tensor, update: int) -> Tensor | None:
        trains_student = update % CRITIC_UPDATES == 0
        with torch.set_grad_enabled(trains_student):
            samples = student.generate(torch.randn_like(real))
        t, fake = torch.randn(len(real), device=real.device).sigmoid().clamp(0.02, 0.98), samples.detach()
        predicted = critic(add_noise(torch.cat([fake, real]), t.repeat(2)), t.repeat(2))[: len(real)]
        fake_logits, real_logits = head(bottleneck.pop()).chunk(2)
        denoising = ((predicted - fake) / (1 - t[:, None, None, None])).square().mean()
        optimizer.zero_grad()
        (denoising + 0.01 * (F.softplus(fake_logits) + F.softplus(-real_logits)).mean()).backward()
        nn.utils.clip_grad_norm_(critic.parameters(), 10)
        optimizer.step()
        if not trains_student:
            return None
        x = add_noise(samples, t)
        from_critic = critic(x, t).detach()
        with torch.no_grad():
            from_teacher = teacher(x, t)
            target = fake - (from_critic - from_teacher) / (fake - from_teacher).abs().mean((1, 2, 3), True)
        return F.mse_loss(samples, target) / 2 + GAN_WEIGHT * F.softplus(-head(bottleneck.pop())).mean()

    return compute_loss


def create_consistency(student: Denoiser, teacher: Denoiser, rate: float) -> Callable[[Tensor, int], Tensor]:
    """With the pseudo-Huber distance and no target EMA, as in Song and Dhariwal (2024)."""
    grid = torch.linspace(START_TIME, 1, CONSISTENCY_STEPS + 1, device=student.unet.device)

    def compute_loss(real: Tensor, update: int) -> Tensor:
        index = torch.randint(CONSISTENCY_STEPS, (len(real),), device=real.device)
        t, later = grid[index], grid[index + 1]
        x = add_noise(real, t)
        with torch.no_grad():
            x_later = torch.lerp(x, teacher(x, t), ((later - t) / (1 - t))[:, None, None, None])
            target = student(x_later, later)
        distances = (student(x, t) - target).square().flatten(1).sum(1)
        return (distances + 0.00054**2 * real[0].numel()).sqrt().mean()

    return compute_loss


PEERS = {"dmd2": create_dmd2, "consistency": create_consistency}


def train_peer(
    method: str, teacher: str, images: np.ndarray, rate: float, minutes: float, path: Path
) -> None:
    deadline, device = time.monotonic() + 60 * minutes, select_device()
    torch.manual_seed(0)
    student = Denoiser(teacher).to(device)
    frozen, average = (copy.deepcopy(student).requires_grad_(False) for _ in range(2))
    compute_loss, optimizer = (
        PEERS[method](student, frozen, rate),
        torch.optim.AdamW(student.parameters(), rate),
    )
    for update in count():
        if time.monotonic() > deadline:
            break
        real = torch.tensor(images[torch.randint(len(images), (BATCH_SIZE,))], device=device)
        if (loss := compute_loss(real.permute(0, 3, 1, 2) / 127.5 - 1, update)) is not None:
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(student.parameters(), 10)
            optimizer.step()
            for averaged, trained in zip(average.parameters(), student.parameters(), strict=True):
                averaged.lerp_(trained.detach(), 1 - EMA_DECAY)
    save_file(average.state_dict(), path)


def load_peer(path: Path, teacher: str) -> Callable[[int], np.ndarray]:
    """A function from a count to that many uint8 images."""
    student, device = Denoiser(teacher), select_device()
    student.load_state_dict(load_file(path))
    config = student.to(device).unet.config

    @torch.no_grad()
    def draw_images(count: int) -> np.ndarray:
        shape = count, config.in_channels, config.sample_size, config.sample_size
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        images = torch.cat([student.generate(batch.to(device)) for batch in noise.split(50)])
        return (127.5 * (images.clamp(-1, 1) + 1)).round().byte().permute(0, 2, 3, 1).numpy(force=True)

    return draw_images
