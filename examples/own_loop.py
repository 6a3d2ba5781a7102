"""Add the penalty to a flow-matching loop of your own, or post-train its model for one step.

python examples/own_loop.py data.npz
"""

import argparse
import copy

import torch
from torch import nn
from torch.nn.functional import mse_loss

import isofm
from isofm.data import read
from isofm.metrics.distances import wasserstein
from isofm.processors import create_processor

STEPS = (1, 2, 4, 32)


class Velocity(nn.Module):
    def __init__(self, size, width=128):
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.layers = nn.Sequential(nn.Linear(size + 8, width), nn.SiLU(), *hidden, nn.Linear(width, size))

    def forward(self, x, t):
        return self.layers(torch.cat([x, torch.cos(torch.pi * t[:, None] * torch.arange(8))], dim=1))


def train_model(data, updates, use_penalty):
    torch.manual_seed(0)
    model = Velocity(data.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        x1 = data[torch.randint(len(data), (256,))]
        x0, t = torch.randn_like(x1), torch.randn(256).sigmoid()
        x_t = torch.lerp(x0, x1, t[:, None])

        if use_penalty:
            v, penalty = isofm.isokinetic(model, x_t, t)
            loss = mse_loss(v, x1 - x0) + penalty
        else:
            v = model(x_t, t)
            loss = mse_loss(v, x1 - x0)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def post_train_model(teacher, size, updates):
    """Train a copy of `teacher` to reach in one step the samples that the teacher reaches in 32."""
    torch.manual_seed(0)
    noise = torch.randn(32 * updates, size)  # each pair is used about eight times
    endpoints = isofm.sample(teacher, noise, 32, solver="adams-bashforth")
    student = copy.deepcopy(teacher).train()
    optimizer = torch.optim.AdamW(student.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for rows in torch.randint(len(noise), (updates, 256)):
        loss = isofm.endpoint_loss(student, noise[rows], endpoints[rows])

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return student.eval()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="vectors in any form that `isofm train` reads")
    parser.add_argument("--updates", type=int, default=5000)
    args = parser.parse_args(argv)

    dataset = read(args.data)
    processor = create_processor(dataset.schema).fit(dataset)
    data = processor.encode(torch.tensor(dataset.examples)).flatten(1)  # about unit scale
    torch.manual_seed(0)
    test_data, data = data[torch.randperm(len(data))].tensor_split([min(1000, len(data) // 5)])
    noise = torch.randn_like(test_data)

    def print_row(name, model, step_counts):
        distances = [wasserstein(isofm.sample(model, noise, steps), test_data) for steps in step_counts]
        print(f"{name:28}" + "".join(f"{distance:8.3f}" for distance in distances))

    print(f"{'Wasserstein distance, steps':28}" + "".join(f"{steps:8}" for steps in STEPS))
    plain = train_model(data, args.updates, use_penalty=False)
    print_row("flow matching", plain, STEPS)
    print_row("with the penalty", train_model(data, args.updates, use_penalty=True), STEPS)
    # A student is valid only at the step count that it was post-trained for.
    print_row("post-trained", post_train_model(plain, data.shape[1], args.updates), [1])


if __name__ == "__main__":
    main()
