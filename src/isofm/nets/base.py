"""The interface of a network."""

import copy
from collections.abc import Iterable
from typing import ClassVar, Self

import numpy as np
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.nets.layers import ConditionEmbedding

MIN_MUON_WIDTH = 32


class Network(nn.Module):
    """A velocity, called as `net(x, t, condition)`; a flow map also takes the jump length `h`."""

    is_stochastic: ClassVar[bool] = False
    """Whether a forward pass may draw random numbers, update buffers or skip parameters."""
    is_pretrained: ClassVar[bool] = False
    """Whether the initial weights may be trained already."""
    has_condition_embedding: ClassVar[bool] = True
    """Whether it can embed a null condition, clusters and a jump length."""
    prefers_bfloat16: ClassVar[bool] = True
    supports_imputation: ClassVar[bool] = False
    """Whether it takes an example's known values as an input."""

    BOUNDARY_LAYERS: ClassVar = frozenset({"stem", "head", "time", "jump", "vector", "text"})

    def clone(self) -> Self:
        """An independent copy, except for the weights that no copy trains."""
        return copy_module(self, shared=self.get_shared_parameters())

    def create_student(self) -> Self:
        return self.clone()

    def get_shared_parameters(self) -> list[Tensor]:
        return []

    def get_start_time(self) -> float:
        """The earliest time at which the network was trained."""
        return 0.0

    def get_student_times(self, start: float, steps: int) -> tuple[float, ...]:
        """The Euler time grid for a student of this network, from about `start`."""
        return tuple(np.linspace(start, 1, steps + 1).tolist())

    def scale_noise(self, noise: Tensor, t: float) -> Tensor:
        """The state from which sampling starts at time `t`: the noise's part of x alone."""
        return (1 - t) * noise

    def embed_images(self, condition: Conditions) -> Conditions:
        """An equivalent condition, with which the image encoders need not run again at each step."""
        for layer in self.children():
            if isinstance(layer, ConditionEmbedding):
                return layer.embed_images(condition)
        return condition

    def get_muon_parameters(self) -> list[Tensor]:
        """The matrices and kernels between two hidden layers, which are what Muon suits."""
        weights: list[Tensor] = [
            layer.weight
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
            and self.BOUNDARY_LAYERS.isdisjoint(name.split("."))
            and min(layer.weight.shape[:2]) >= MIN_MUON_WIDTH
            and layer.weight.requires_grad
        ]
        return list(dict.fromkeys(weights))


def copy_module[Module: nn.Module](module: Module, shared: Iterable[Tensor]) -> Module:
    """A deep copy that refers to the tensors `shared`, and does not copy them."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
