"""The frozen pretrained models of a run, pinned when it starts."""

from typing import Self

from pydantic import BaseModel

from isofm.conditions.text import TextConfig
from isofm.data import Schema
from isofm.model.metadata import ModelMetadata
from isofm.processors import VaeConfig
from isofm.training.config import Config
from isofm.utils.pretrained import Pretrained


class FrozenModels(BaseModel):
    vae: VaeConfig | None = None
    text_encoder: TextConfig | None = None

    @classmethod
    def resolve(cls, config: Config, schema: Schema, parent: ModelMetadata | None) -> Self:
        """Those that `config` names. A fine-tuned model otherwise keeps its parent's."""
        vae, text_encoder = (parent.vae, parent.text_encoder) if parent else (None, None)
        if config.vae:
            vae = VaeConfig.from_pretrained(Pretrained.resolve(config.vae, "config.json"))
        if schema.has_captions and (text_encoder is None or "text_encoder" in config.get_explicit()):
            text_encoder = TextConfig.from_pretrained(Pretrained.resolve(config.text_encoder, "config.json"))
        return cls(vae=vae, text_encoder=text_encoder if schema.has_captions else None)
