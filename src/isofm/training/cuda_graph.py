"""Replaying a function as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from isofm.utils.torch_private import tree_leaves, tree_map

WARMUP_CALLS = 2  # compilation, cuDNN's algorithm search and lazy allocation cannot be captured


class CudaGraphFunction[Inputs]:
    """Calls `function` eagerly at first, then captures it and replays the graph.

    Every call has the function's side effects exactly once. The inputs are tensors of fixed shapes, in any
    container. The function must not synchronize with the host or draw random numbers.
    """

    def __init__(self, function: Callable[[Inputs], Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._call_count = 0

    def __call__(self, inputs: Inputs) -> Tensor:
        with torch.cuda.device(self._device):  # a graph captures the current device's kernels only
            return self._run(inputs)

    def _run(self, inputs: Inputs) -> Tensor:
        self._call_count += 1
        if self._call_count <= WARMUP_CALLS:
            return self._warm_up(inputs)
        if self._call_count == WARMUP_CALLS + 1:
            self._inputs = tree_map(torch.clone, inputs)
            # Other threads may use the GPU meanwhile, to prefetch batches.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._output = self._function(self._inputs)
        for static, tensor in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self._output.clone()

    def _warm_up(self, inputs: Inputs) -> Tensor:
        """Run on the capture stream, to which autograd binds its gradient accumulators."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(tree_map(torch.clone, inputs))
        self._stream.synchronize()
        return output
