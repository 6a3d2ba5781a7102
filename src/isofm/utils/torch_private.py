"""Every private torch API in use. None of them has a public equivalent in torch 2.11."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["BatchNormBase", "tree_leaves", "tree_map", "tree_map_only"]

foreach_add_ = torch._foreach_add_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_sub = torch._foreach_sub
foreach_sub_ = torch._foreach_sub_


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper, which prefixes every parameter name."""
    return getattr(module, "_orig_mod", module)


def is_compiler_error(error: BaseException) -> bool:
    """Whether Dynamo or Inductor raised it."""
    from torch._dynamo.exc import TorchDynamoException  # the import takes a second

    return isinstance(error, TorchDynamoException)
