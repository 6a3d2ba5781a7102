"""Four-channel images as input to a network that takes RGB."""

import torch
from torch import Tensor


def unpack_alpha(images: Tensor) -> Tensor:
    """(B, 4, H, W) -> (B, 3, H, 2W): the color, and beside it the alpha in gray. Others are unchanged.

    Compositing would hide some values from the network, and a loss on its features would leave those free.
    """
    if images.shape[1] != 4:
        return images
    return torch.cat([images[:, :3], images[:, 3:].expand(-1, 3, -1, -1)], dim=3)
