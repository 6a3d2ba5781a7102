"""The baseline of pusht.py: a 1-D U-Net with FiLM conditioning (Chi et al., 2023), sampled with DDIM.

It is narrow enough to train on a CPU, and has isofm's windows, state features and action offsets.
"""

import time
from itertools import count

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler
from torch import nn

from isofm.conditions import ConditionEncoders
from isofm.data import read
from isofm.nets.layers import get_timestep_embedding
from isofm.processors import create_processor
from isofm.training.lr_scheduler import Schedule

WIDTHS, EMBEDDING_WIDTH, KERNEL_SIZE = (32, 64, 128), 128, 5
TRAIN_TIMESTEPS, BATCH_SIZE, LEARNING_RATE = 100, 64, 2e-3


def create_convolution(in_channels, out_channels):
    convolution = nn.Conv1d(in_channels, out_channels, KERNEL_SIZE, padding=KERNEL_SIZE // 2)
    return nn.Sequential(convolution, nn.GroupNorm(8, out_channels), nn.SiLU())


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first = create_convolution(in_channels, out_channels)
        self.second = create_convolution(out_channels, out_channels)
        self.film = nn.Linear(EMBEDDING_WIDTH, 2 * out_channels)
        self.shortcut = nn.Conv1d(in_channels, out_channels, 1)

    def forward(self, x, embedding):
        scale, shift = self.film(embedding)[..., None].chunk(2, dim=1)
        return self.shortcut(x) + self.second(self.first(x) * (1 + scale) + shift)


class UNet1d(nn.Module):
    def __init__(self, action_size, condition_size):
        super().__init__()
        self.embedding = nn.Sequential(
            nn.Linear(32 + condition_size, 2 * EMBEDDING_WIDTH),
            nn.SiLU(),
            nn.Linear(2 * EMBEDDING_WIDTH, EMBEDDING_WIDTH),
            nn.SiLU(),
        )
        self.down = nn.ModuleList(map(ResidualBlock, (action_size, *WIDTHS), WIDTHS))
        self.middle = ResidualBlock(WIDTHS[-1], WIDTHS[-1])
        self.up = nn.ModuleList(ResidualBlock(WIDTHS[i + 1] + WIDTHS[i], WIDTHS[i]) for i in (1, 0))
        self.head = nn.Conv1d(WIDTHS[0], action_size, 1)

    def forward(self, x, timestep, condition):
        embedding = self.embedding(torch.cat([get_timestep_embedding(timestep, 32, 5e-3, 0.3), condition], 1))
        x, skips = self.down[0](x.mT, embedding), []
        for block in self.down[1:]:
            skips.append(x)
            x = block(F.avg_pool1d(x, 2), embedding)
        x = self.middle(x, embedding)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1), embedding)
        return self.head(x).mT


class DiffusionModel(nn.Module):
    """Has the part of `Generator`'s interface that a `Policy` uses."""

    def __init__(self, recording, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.data = read(recording)
        self.schema = self.data.schema
        self.processor = create_processor(self.schema).fit(self.data)
        self.encoder = ConditionEncoders(self.schema).vector
        self.encoder.fit(self.data)
        self.net = UNet1d(self.schema.shape[1], len(self.encoder.null))
        self.scheduler = DDIMScheduler(
            TRAIN_TIMESTEPS,
            beta_schedule="squaredcos_cap_v2",
            prediction_type="v_prediction",
            timestep_spacing="trailing",
            clip_sample=False,
        )

    def fit(self, cpu_seconds):
        history = torch.from_numpy(self.data.condition)
        chunks = self.processor.encode_relative(torch.from_numpy(self.data.examples), history)
        conditions = self.encoder.encode(history)
        masks = torch.arange(chunks.shape[1]) < torch.from_numpy(self.data.lengths)[:, None]
        optimizer = torch.optim.AdamW(self.net.parameters(), betas=(0.9, 0.99), fused=True)
        start_time = time.process_time()
        for update in count():
            if (progress := (time.process_time() - start_time) / cpu_seconds) >= 1:
                return self
            rows, timesteps = (torch.randint(high, (BATCH_SIZE,)) for high in (len(chunks), TRAIN_TIMESTEPS))
            clean, noise = chunks[rows], torch.randn_like(chunks[rows])
            prediction = self.net(
                self.scheduler.add_noise(clean, noise, timesteps), timesteps, conditions[rows]
            )
            (prediction - self.scheduler.get_velocity(clean, noise, timesteps))[
                masks[rows]
            ].square().mean().backward()
            nn.utils.clip_grad_norm_(self.net.parameters(), 1)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * Schedule().get_lr_multiplier(update, progress)
            optimizer.step()
            optimizer.zero_grad()

    @torch.inference_mode()
    def sample(self, n, *, steps, condition, seed):
        history = torch.from_numpy(condition["vector"])
        encoded = self.encoder.encode(history)
        x = torch.randn(n, *self.schema.shape, generator=torch.Generator().manual_seed(seed))
        self.scheduler.set_timesteps(steps)
        for timestep in self.scheduler.timesteps:
            x = self.scheduler.step(self.net(x, timestep.expand(n), encoded), timestep, x).prev_sample
        return self.processor.decode_relative(x, history).numpy()

    def export(self, path, **_):
        """Write one evaluation of the U-Net, so its latency excludes the scheduler and the normalization."""
        inputs = torch.zeros(1, *self.schema.shape), torch.zeros(1), self.encoder.null[None]
        torch.onnx.export(self.net.eval(), inputs, path, external_data=False, verbose=False)
