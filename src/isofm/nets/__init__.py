"""The networks: DiT, U-Net and MLP, and adapters for a user's module and for diffusers."""

import torch
from torch import nn

from isofm.nets.adapter import ModuleAdapter
from isofm.nets.architecture import CUSTOM, Architecture, parse_family
from isofm.nets.base import Network
from isofm.nets.converted import ConvertedNetwork
from isofm.nets.denoiser import DiffusersDenoiser
from isofm.nets.dit import DiT
from isofm.nets.mlp import MLP
from isofm.nets.sequence import SequenceMLP
from isofm.nets.tabular import TabularMLP
from isofm.nets.unet import UNet
from isofm.utils.errors import IsofmError

__all__ = ["Architecture", "Network", "build", "get_network_class"]

BUILT_IN = {"dit": DiT, "unet": UNet, "mlp": MLP, "seq": SequenceMLP, "tabular": TabularMLP}


def get_network_class(name: str) -> type[Network]:
    """The class behind a name such as `unet-s`. Its attributes declare what the network supports."""
    return BUILT_IN.get(parse_family(name), ModuleAdapter)


def build(architecture: Architecture, module: nn.Module | None = None) -> Network:
    """A newly initialized network or, for a user's own architecture, `module` in its adapter."""
    if architecture.convention:
        inner = build(architecture.model_copy(update={"convention": None}), module)
        return ConvertedNetwork(inner, architecture.convention)
    if architecture.denoiser and module is None:
        return DiffusersDenoiser(architecture.denoiser)
    if architecture.family == CUSTOM:
        if module is None:
            raise IsofmError(
                "This run uses a module of your own. In Python, pass an instance of it as `net`."
            )
        return ModuleAdapter(module).initialize_lazy_layers(architecture)
    if module is not None:
        raise IsofmError(f"This run uses the built-in network {architecture.name!r}. Leave `net` out.")
    net: Network = BUILT_IN[architecture.family](architecture)
    return net.to(memory_format=torch.channels_last)
