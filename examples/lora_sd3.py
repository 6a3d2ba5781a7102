"""Straighten an SD3 transformer by training a LoRA, on its shifted time grid and with per-row loss weights.

    python examples/lora_sd3.py images.npz
    python examples/lora_sd3.py latents.npz --checkpoint sd3/ --device cuda --batch-size 4 --samples 32

Without a checkpoint, a tiny transformer is first trained on the file's `images` and `labels`, with 8 x 8
thumbnails for latents and random vectors for prompts. With one, the file holds `latents` (the VAE's, shifted
and scaled), and each row's `prompt_embeds` and `pooled_prompt_embeds`. Needs diffusers and peft.
"""

import argparse
from functools import partial

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from diffusers.training_utils import compute_loss_weighting_for_sd3
from peft import LoraConfig
from torch.nn.functional import adaptive_avg_pool2d

import isofm
from isofm.metrics.distances import energy_distance

SD3 = isofm.Convention(noise_at=1, time_scale=1000)


def load_pretrained(arrays, checkpoint):
    transformer = SD3Transformer2DModel.from_pretrained(checkpoint, subfolder="transformer")
    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(checkpoint, subfolder="scheduler")
    tensors = [torch.tensor(arrays[key]) for key in ("latents", "prompt_embeds", "pooled_prompt_embeds")]
    return transformer, scheduler, tensors


def build_tiny_model(arrays):
    images, labels = torch.tensor(arrays["images"][:20_000]), torch.tensor(arrays["labels"][:20_000]).long()
    latents = adaptive_avg_pool2d(images.permute(0, 3, 1, 2).float(), 8)
    prompts = torch.randn(int(labels.max()) + 1, 2, 16)[labels]
    transformer = SD3Transformer2DModel(
        sample_size=8,
        patch_size=4,
        in_channels=latents.shape[1],
        out_channels=latents.shape[1],
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=32,
        caption_projection_dim=64,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        pos_embed_max_size=2,
    )
    tensors = [(latents - latents.mean()) / latents.std(), prompts, prompts.mean(1)]
    return transformer, FlowMatchEulerDiscreteScheduler(shift=3.0), tensors


def predict_velocity(transformer, x, timestep, prompt):
    embeds, pooled = prompt
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
        return transformer(
            x, encoder_hidden_states=embeds, pooled_projections=pooled, timestep=timestep
        ).sample


def train_transformer(transformer, shift, tensors, updates, args, strength):
    """Train the weights that require gradients. Strength 0 is plain flow matching."""
    velocity = partial(predict_velocity, transformer.train())
    weights = [weight for weight in transformer.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.learning_rate or (1e-4 if args.checkpoint else 3e-3))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        rows = torch.randint(len(tensors[0]), (args.batch_size,))
        latents, *prompt = (tensor[rows].to(args.device, torch.float32) for tensor in tensors)
        noise = torch.randn_like(latents)
        # Shifted logit-normal times, as in SD3's training.
        sigma = torch.sigmoid(torch.randn(len(rows), device=args.device) + np.log(shift))
        noisy = torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1))

        v, penalty = isofm.isokinetic(
            velocity,
            noisy,
            1000 * sigma,
            condition=prompt,
            strength=strength,
            reduction="none",
            convention=SD3,
        )
        error = (v.float() - (noise - latents)).square().mean((1, 2, 3))
        loss = (compute_loss_weighting_for_sd3("cosmap", sigma) * (error + penalty)).mean()

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def compute_test_distance(transformer, scheduler, test_tensors, steps, args):
    # The scheduler's default last step has almost zero length, so pass uniformly spaced sigmas.
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
    velocity, samples, generator = (
        partial(predict_velocity, transformer.eval()),
        [],
        torch.Generator().manual_seed(0),
    )
    for batch in zip(*(tensor.split(args.batch_size) for tensor in test_tensors), strict=True):
        latents, *prompt = (tensor.to(args.device, torch.float32) for tensor in batch)
        noise = torch.randn(latents.shape, generator=generator).to(args.device)
        times = 1000 * scheduler.sigmas
        samples.append(isofm.sample(velocity, noise, times=times, condition=prompt, convention=SD3))
    return energy_distance(torch.cat(samples), test_tensors[0])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="an .npz file")
    parser.add_argument("--checkpoint", help="a diffusers SD3 pipeline, as a directory or a Hub ID")
    parser.add_argument("--out", help="the output directory for the LoRA trained with the penalty")
    parser.add_argument("--updates", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--samples", type=int, default=1000, help="rows held out for scoring")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    with np.load(args.data) as arrays:
        transformer, scheduler, tensors = (
            load_pretrained(arrays, args.checkpoint) if args.checkpoint else build_tiny_model(arrays)
        )
    order = torch.randperm(len(tensors[0]))
    test_tensors, tensors = (
        [tensor[rows] for tensor in tensors] for rows in order.tensor_split([args.samples])
    )
    transformer.to(args.device)
    if not args.checkpoint:
        train_transformer(transformer, scheduler.shift, tensors, 2 * args.updates, args, strength=0)

    print(f"{'Energy distance, steps':28}" + "".join(f"{steps:8}" for steps in (1, 2, 4, 32)))
    for name, strength in (("flow matching", 0), ("with the penalty", "auto")):
        torch.manual_seed(1)
        layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "linear"]
        transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=layers))
        train_transformer(transformer, scheduler.shift, tensors, args.updates, args, strength)
        distances = [
            compute_test_distance(transformer, scheduler, test_tensors, steps, args)
            for steps in (1, 2, 4, 32)
        ]
        print(f"{name:28}" + "".join(f"{distance:8.3f}" for distance in distances))
        if args.out and strength:
            transformer.save_lora_adapter(args.out)
        transformer.unload_lora()


if __name__ == "__main__":
    main()
