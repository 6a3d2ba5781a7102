"""Train a small Fashion-MNIST pipeline with plain diffusers code, as a teacher for `distillation.py`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel

BATCH_SIZE, VALIDATION_ROWS = 32, 5000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds fashion-mnist-train.npz")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--updates", type=int, default=2000)
    args = parser.parse_args()

    torch.manual_seed(0)
    images = torch.from_numpy(np.load(args.data / "fashion-mnist-train.npz")["images"][:-VALIDATION_ROWS])
    unet = UNet2DModel(
        sample_size=28,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,
        attention_head_dim=32,
    )
    scheduler = DDIMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    optimizer = torch.optim.AdamW(unet.parameters(), 2e-3, fused=True)
    lr_scheduler = get_cosine_schedule_with_warmup(optimizer, 50, args.updates)
    ema = EMAModel(unet.parameters(), decay=0.99)
    for _ in range(args.updates):
        clean = images[torch.randint(len(images), (BATCH_SIZE,))].permute(0, 3, 1, 2) / 127.5 - 1
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, (BATCH_SIZE,))
        prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        (prediction - scheduler.get_velocity(clean, noise, timesteps)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        lr_scheduler.step()
        ema.step(unet.parameters())
    ema.copy_to(unet.parameters())
    DDIMPipeline(unet, scheduler).save_pretrained(args.out)


if __name__ == "__main__":
    main()
