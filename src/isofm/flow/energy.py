"""Post-training with a strictly proper scoring rule (Gneiting and Raftery, 2007)."""

from torch import Tensor
from torch.linalg import vector_norm

from isofm.utils.errors import IsofmError


def energy_score(first: Tensor, second: Tensor, target: Tensor) -> Tensor:
    """The energy score of a conditional generator, from two of its samples for each real example.

        (|first - target| + |second - target| - |first - second|) / 2

    Its expectation is lowest when the samples have the target's distribution given the condition, whereas a
    squared error is lowest at the blurred conditional mean. It is insensitive to detail in many dimensions,
    so score images by patches or local features. With D = 1 it is the CRPS.

        first, second = (encoder(student(torch.randn_like(images), condition)) for _ in range(2))
        loss = isofm.energy_score(first, second, encoder(images))

    Args:
        first: Generated features, (B, ..., D). The norm is Euclidean, over D.
        second: The same, from the same conditions and independent noise.
        target: The features of the real example that each condition belongs to.

    Returns:
        The mean score over all the other axes, a scalar.
    """
    if first.ndim < 2 or not first.shape == second.shape == target.shape:
        shapes = ", ".join(str(tuple(features.shape)) for features in (first, second, target))
        raise IsofmError(f"first, second and target must have one shape, (B, ..., D); got {shapes}.")
    error = vector_norm(first - target, dim=-1) + vector_norm(second - target, dim=-1)
    score: Tensor = (error - vector_norm(first - second, dim=-1)).mean() / 2
    return score
