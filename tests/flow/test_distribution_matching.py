"""Distribution matching between Gaussians, whose velocities are known."""

import torch
from torch.testing import assert_close

import isofm


def create_gaussian_velocity(mean, deviation):
    def evaluate(x, t):
        t = t[:, None]
        variance = (1 - t) ** 2 + (t * deviation) ** 2
        return mean + (t * deviation**2 - (1 - t)) / variance * (x - t * mean)

    return evaluate


def compute_losses(samples, teacher, critic):
    t, noise = 0.05 + 0.9 * torch.rand(len(samples)), torch.randn_like(samples)
    return isofm.distribution_matching_loss(samples, teacher, critic, t=t, noise=noise)


def test_a_student_with_an_exact_critic_converges_to_the_teacher():
    mean, deviation = (torch.tensor(value, requires_grad=True) for value in (-1.0, 0.2))
    optimizer, teacher = torch.optim.SGD([mean, deviation], 0.3), create_gaussian_velocity(0.5, 1.5)
    for _ in range(150):
        critic = create_gaussian_velocity(mean.detach(), deviation.detach())
        optimizer.zero_grad()
        compute_losses(mean + deviation * torch.randn(128, 8), teacher, critic).student.backward()
        optimizer.step()
    assert_close(torch.stack([mean, deviation]), torch.tensor([0.5, 1.5]), rtol=0, atol=0.02)


def test_the_critics_loss_is_least_at_the_students_mean_and_leaves_the_student_alone():
    samples = (1 + torch.randn(20_000, 2)).requires_grad_()
    means = torch.tensor([0.5, 1.5], requires_grad=True)
    losses = compute_losses(samples, create_gaussian_velocity(0, 1), create_gaussian_velocity(means, 1))
    losses.critic.backward()
    assert samples.grad is None and means.grad[0] < 0 < means.grad[1]
