"""Tiny SD- and SD3-shaped pipelines on captioned shapes, distilled with a LoRA and loaded back in diffusers.

The teacher learns every caption. The distillation's prompts leave out a fifth of them, which are scored.
Repeating the command resumes it.
"""

import argparse
from itertools import product
from pathlib import Path

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from timing import print_table
from tiny_pipelines import create_sd, create_sd3

import isofm
from isofm.data.images import make_grid

COLORS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "white": (1, 1, 1)}
SHAPES, ROWS, COLUMNS = ("square", "cross"), ("top", "bottom"), ("left", "right")
ATTRIBUTES = list(product(COLORS, SHAPES, ROWS, COLUMNS))
CAPTIONS = [" ".join(words) for words in ATTRIBUTES]
IS_UNSEEN = np.arange(len(CAPTIONS)) % 5 == 0
BATCH_SIZE, SAMPLES_PER_PROMPT = 32, 16


def draw_variants(color: str, shape: str, row: str, column: str) -> torch.Tensor:
    """The caption's nine images, (9, 3, 16, 16) in [-1, 1], which differ in their offset."""
    mask = torch.ones(6, 6)
    if shape == "cross":
        mask[:2, :2] = mask[:2, 4:] = mask[4:, :2] = mask[4:, 4:] = 0
    top, left, images = 8 * ROWS.index(row), 8 * COLUMNS.index(column), torch.zeros(9, 3, 16, 16)
    for image, (y, x) in zip(images, product(range(top, top + 3), range(left, left + 3)), strict=True):
        image[:, y : y + 6, x : x + 6] = mask * torch.tensor(COLORS[color])[:, None, None]
    return 2 * images - 1


IMAGES = torch.cat([draw_variants(*words) for words in ATTRIBUTES])


def fit(module: torch.nn.Module, compute_loss, updates: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), rate, betas=(0.9, 0.99), fused=True)
    lr_scheduler = diffusers.get_cosine_schedule_with_warmup(optimizer, 20, updates)
    for _ in range(updates):
        compute_loss(torch.randint(len(IMAGES), (BATCH_SIZE,))).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        lr_scheduler.step()


def train_vae(vae: diffusers.AutoencoderKL, path: Path) -> None:
    def compute_loss(rows: torch.Tensor) -> torch.Tensor:
        """Most pixels are black, so the shape's own count more, and so do their colors."""
        images = IMAGES[rows[:8]]
        errors, weights = vae(images).sample - images, 3 + 2 * images.amax(1, keepdim=True)
        return (weights * (errors.square() + 3 * (errors - errors.mean(1, keepdim=True)).square())).mean()

    if not path.exists():
        fit(vae, compute_loss, 800, 3e-3)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(vae.state_dict(), path)
    vae.load_state_dict(load_file(path))


def train_teacher(name: str, updates: int, directory: Path) -> None:
    torch.manual_seed(0)
    pipeline = {"sd": create_sd, "sd3": create_sd3}[name]([*COLORS, *SHAPES, *ROWS, *COLUMNS])
    vae, prompts = pipeline.vae, [*CAPTIONS, ""]
    train_vae(vae, directory.with_name("vae.safetensors"))
    with torch.no_grad():
        latents = vae.encode(IMAGES).latent_dist.mode() - (vae.config.shift_factor or 0)
        vae.register_to_config(scaling_factor=1 / latents.square().mean().sqrt().item())
        latents *= vae.config.scaling_factor
        if name == "sd":
            tokens, _ = pipeline.encode_prompt(prompts, "cpu", 1, False)
        else:
            tokens, _, pooled, _ = pipeline.encode_prompt(
                prompts, None, None, do_classifier_free_guidance=False
            )

    def compute_loss(rows: torch.Tensor) -> torch.Tensor:
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        captions = (rows // 9).where(torch.rand(len(rows)) > 0.1, len(CAPTIONS))
        if name == "sd":
            timesteps = (1000 * torch.rand(len(rows)).sqrt()).long()
            noisy = pipeline.scheduler.add_noise(clean, noise, timesteps)
            levels = pipeline.scheduler.alphas_cumprod[timesteps, None, None, None]
            errors = (pipeline.unet(noisy, timesteps, tokens[captions]).sample - noise).square()
            return (errors / levels.clamp(min=0.03)).mean()  # the caption matters at high noise
        sigmas = (torch.randn(len(rows)) + 1).sigmoid()
        noisy = torch.lerp(clean, noise, sigmas[:, None, None, None])
        output = pipeline.transformer(noisy, tokens[captions], pooled[captions], 1000 * sigmas).sample
        return F.mse_loss(output, noise - clean)

    fit(pipeline.unet if name == "sd" else pipeline.transformer, compute_loss, updates, 3e-3)
    pipeline.save_pretrained(directory)


def measure_accuracy(directory: Path, **arguments: object) -> float:
    """The fraction of samples for unseen prompts whose nearest real image has the same caption."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(directory)
    pipeline.set_progress_bar_config(disable=True)
    expected = np.flatnonzero(IS_UNSEEN).repeat(SAMPLES_PER_PROMPT)
    prompts, generator = [CAPTIONS[index] for index in expected], torch.Generator().manual_seed(0)
    images = pipeline(prompts, generator=generator, output_type="pt", **arguments).images
    grid = make_grid((255 * images).byte().permute(0, 2, 3, 1).numpy(), SAMPLES_PER_PROMPT)
    grid.save(directory.with_name(f"{directory.name}.png"))
    nearest = torch.cdist(2 * images.flatten(1) - 1, IMAGES.flatten(1)).argmin(1)
    return float((nearest.numpy() // 9 == expected).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("sd", "sd3"))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--teacher-updates", type=int, default=1000)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--lora", type=int, default=8)
    args = parser.parse_args()
    teacher = args.out / f"{args.name}-teacher-{args.teacher_updates}"
    student = teacher.with_name(f"{teacher.name}-student-{args.updates}")
    if not teacher.exists():
        train_teacher(args.name, args.teacher_updates, teacher)
    if not student.exists():
        prompts = [caption for caption, is_unseen in zip(CAPTIONS, IS_UNSEEN, strict=True) if not is_unseen]
        settings = {"lora": args.lora, "updates": args.updates, "batch_size": 16}
        isofm.distill(teacher, prompts=prompts, out=f"{student}-run", **settings).save_pretrained(
            student, diffusers=True
        )
    rows = [
        ["teacher, 10 guided steps", measure_accuracy(teacher, num_inference_steps=10)],
        ["student, 1 step", measure_accuracy(student, num_inference_steps=1, guidance_scale=1)],
    ]
    print_table(args.name, ["sampler", "unseen prompts followed"], rows)


if __name__ == "__main__":
    main()
