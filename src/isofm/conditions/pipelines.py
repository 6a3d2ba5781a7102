"""The prompt embeddings of a diffusers pipeline."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isofm.utils.errors import import_optional
from isofm.utils.pretrained import Pretrained

INDEX_FILE = "model_index.json"


@cache
def load_pipeline(source: Pretrained) -> Any:
    """One frozen copy for the process, whose weights every user shares."""
    # A component that was left out when saving, as SD3's T5 often is, must be left out again.
    omitted = {name: None for name, entry in source.read_json(INDEX_FILE).items() if entry == [None, None]}
    pipeline = source.load(import_optional("diffusers", "diffusers").DiffusionPipeline, **omitted)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            component.float().requires_grad_(False).eval()  # a text encoder loads in its saved dtype
    return pipeline


def embed_pipeline_prompts(source: Pretrained, prompts: list[str], device: torch.device) -> Tensor:
    """(N, size): the token embeddings, flattened, then the pooled embedding if the pipeline has one."""
    pipeline = load_pipeline(source)
    for name, component in pipeline.components.items():
        if name.startswith("text_encoder") and component is not None:
            component.to(device)
    parameters = inspect.signature(pipeline.encode_prompt).parameters
    texts = {name: prompts for name in ("prompt", "prompt_2", "prompt_3") if name in parameters}
    embeddings = pipeline.encode_prompt(
        **texts, device=device, num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    return torch.cat([part.flatten(1) for part in embeddings if part is not None], 1)
