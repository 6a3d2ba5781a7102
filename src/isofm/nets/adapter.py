"""A user's own module behind the interface of the built-in networks."""

import copy
import inspect
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from isofm.conditions import Conditions, get_image_key
from isofm.data import Schema
from isofm.nets.architecture import Architecture
from isofm.nets.base import Network
from isofm.utils.errors import IsofmError, format_names


class ModuleAdapter(Network):
    """Calls `module(x, t)`, followed by the label, vector, text embedding and images that the data has."""

    is_stochastic = True
    is_pretrained = True
    has_condition_embedding = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, t: Tensor, condition: Conditions | None = None) -> Tensor:
        condition = condition or {}
        labels = [condition["label"]] if "label" in condition else []
        # The last value or channel only marks a condition as present.
        others = [values[:, :-1] for name, values in condition.items() if name != "label"]
        return self.module(x, t, *labels, *others)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The hooks of `weight_norm`, `spectral_norm` and `prune` leave tensors that torch cannot copy."""
        for value in chain.from_iterable(vars(layer).values() for layer in self.modules()):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        memo[id(self)] = copied = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    @torch.no_grad()
    def initialize_lazy_layers(self, architecture: Architecture) -> Self:
        """Give lazy layers their shapes with one forward pass, which updates no running statistics."""
        if not self._list_lazy_tensors():
            return self
        modes = {layer: layer.training for layer in self.modules()}
        with next(self.parameters()).device:
            condition = {"label": torch.zeros(2, dtype=torch.int64)} if architecture.classes else {}
            sizes = {"vector": architecture.condition_size, "text": architecture.text_size}
            condition |= {name: torch.zeros(2, size + 1) for name, size in sizes.items() if size}
            for index, shape in enumerate(architecture.condition_images):
                condition[get_image_key(index)] = torch.zeros(2, *shape)
            self.eval()(torch.zeros(2, *architecture.shape), torch.full((2,), 0.5), condition)
        for layer, is_training in modes.items():
            layer.training = is_training
        if unused := self._list_lazy_tensors():
            raise IsofmError(
                f"The module's forward pass does not initialize the lazy tensors {format_names(unused, 3)}. "
                "Remove those layers, or give them explicit sizes."
            )
        return self

    def _list_lazy_tensors(self) -> list[str]:
        tensors = chain(self.module.named_parameters(), self.module.named_buffers())
        return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def check_module(module: nn.Module, schema: Schema) -> None:
    """Reject a module that would fail inside the first update."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if not weights:
        raise IsofmError("The module has no weights to train. Call .requires_grad_(True) on it.")
    if any(weight.dtype == torch.float64 for weight in weights):
        raise IsofmError("The module's weights are float64, and training is in float32. Call .float() on it.")
    arguments = ["x", "t", *["label"] * bool(schema.classes), *["condition"] * bool(schema.condition_size)]
    arguments += ["text"] * schema.has_captions + [image.name for image in schema.condition_images]
    if inspect.ismethod(module.forward):  # TorchScript's has no signature
        try:
            inspect.signature(module.forward).bind(*arguments)
        except TypeError as error:
            remedy = ", or pass `unconditional=True`" if arguments[2:] else ""
            raise IsofmError(
                f"On this data the module is called as forward({', '.join(arguments)}), which it does not "
                f"accept ({error}). Change its signature{remedy}."
            ) from None
