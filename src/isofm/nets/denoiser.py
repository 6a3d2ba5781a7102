"""The denoiser of a diffusers pipeline behind the interface of the built-in networks."""

import copy
import json
from typing import Any

import torch
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.conditions.pipelines import load_pipeline
from isofm.nets.architecture import DenoiserConfig
from isofm.nets.base import Network, copy_module
from isofm.utils.errors import IsofmError, format_parameter, import_optional

ADAPTER_MARKER = "lora_"  # in the name of each parameter that peft adds


class DiffusersDenoiser(Network):
    """Takes the pipeline's own timesteps, and returns its own prediction without any learned variance.

    With a LoRA, every copy shares the pipeline's frozen weights, and `state_dict` holds the adapter alone.
    """

    is_stochastic = True
    is_pretrained = True
    has_condition_embedding = False

    def __init__(self, config: DenoiserConfig) -> None:
        super().__init__()
        self.config = config
        if config.lora_rank and torch.get_default_device().type != "meta":
            original = getattr(load_pipeline(config.pipeline), config.component)
            # New parameters on the same storage, so that moving this model to a device moves no other.
            views = {id(weight): nn.Parameter(weight.detach(), False) for weight in original.parameters()}
            self.module = copy.deepcopy(original, views)
        else:
            denoiser_class = getattr(import_optional("diffusers", "diffusers"), config.class_name)
            self.module = denoiser_class.from_config(json.loads(config.arguments))
        if config.lora_rank:
            _add_lora(self.module, config.lora_rank)
            self.register_state_dict_post_hook(_omit_frozen_tensors)  # type: ignore[no-untyped-call]
            self.register_load_state_dict_post_hook(_allow_omitted_tensors)  # type: ignore[no-untyped-call]
        self.train()

    def train(self, mode: bool = True) -> "DiffusersDenoiser":
        """It stays in eval mode, since a DiT would otherwise drop labels at random."""
        return super().train(False)

    def forward(self, x: Tensor, t: Tensor, condition: Conditions | None = None) -> Tensor:
        condition, config, inputs = condition or {}, self.module.config, {}
        if "label" in condition:
            inputs["class_labels"] = condition["label"]
        if "text" in condition:
            tokens = condition["text"]
            if pooled_size := config.get("pooled_projection_dim"):
                tokens, inputs["pooled_projections"] = tokens[:, :-pooled_size], tokens[:, -pooled_size:]
            width = (
                config.get("joint_attention_dim")
                or config.get("encoder_hid_dim")
                or config.cross_attention_dim
            )
            inputs["encoder_hidden_states"] = tokens.unflatten(1, (-1, width))
        return self.module(x, timestep=t, **inputs).sample[:, : x.shape[1]]

    def get_shared_parameters(self) -> list[Tensor]:
        named = self.named_parameters() if self.config.lora_rank else ()
        return [weight for name, weight in named if ADAPTER_MARKER not in name]

    def get_student_times(self, start: float, steps: int) -> tuple[float, ...]:
        return super().get_student_times(0, steps)  # a diffusers flow scheduler starts from pure noise

    def merge(self) -> Any:
        """A standalone copy of the diffusers model on the CPU, with any adapter merged into its weights."""
        module: Any = copy_module(self.module, shared=()).cpu()
        for name, layer in list(module.named_modules()):
            if hasattr(layer, "base_layer"):
                layer.merge()
                module.set_submodule(name, layer.base_layer)
        vars(module).pop("peft_config", None)
        return module


def _add_lora(module: nn.Module, rank: int) -> None:
    peft = import_optional("peft", "diffusers")
    targets = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if rank > (widest := max(len(module.get_parameter(f"{name}.weight")) for name in targets)):
        raise IsofmError(f"{format_parameter('lora', rank)} exceeds the teacher's widest layer, {widest}.")
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), module)


def _omit_frozen_tensors(net: nn.Module, tensors: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in [name for name in tensors if name.startswith(prefix) and ADAPTER_MARKER not in name]:
        del tensors[name]


def _allow_omitted_tensors(net: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [
        name for name in keys.missing_keys if ADAPTER_MARKER in name or "module." not in name
    ]
