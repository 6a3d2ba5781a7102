"""Captions and prompts, through a frozen text encoder."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched, chain
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor, nn

from isofm.conditions.base import ConditionEncoder
from isofm.conditions.pipelines import embed_pipeline_prompts
from isofm.data import Dataset
from isofm.data.cache import get_cached_array
from isofm.data.storage import Array, iter_chunks
from isofm.utils.errors import import_optional
from isofm.utils.pretrained import Pretrained

PROMPT_BATCH_SIZE = 64
MAX_TOKENS = 256
RIDGE = 0.003  # of the total variance; weaker directions are attenuated
MIN_VARIANCE = 0.01  # of unit vectors; it keeps the rounding errors of equal captions from being magnified
MIN_RELATIVE_GAIN = 0.01


class TextConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    source: Pretrained
    size: PositiveInt
    """The values in one embedding."""
    is_pipeline: bool = False
    """Whether `source` is a diffusers pipeline, and not a transformers encoder."""

    @classmethod
    def from_pretrained(cls, source: Pretrained) -> Self:
        return cls(source=source, size=_load_sentence_encoder(source)[1].config.hidden_size)


class TextEncoder(ConditionEncoder):
    """The values of this condition are embeddings, (B, size), which `embed` computes from strings."""

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config

    def embed(self, prompts: Sequence[str], device: torch.device) -> Array:
        """Strings -> float32 (N, size). A repeated prompt is embedded once."""
        indices = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        embed = embed_pipeline_prompts if self.config.is_pipeline else _embed_sentences
        with torch.no_grad():
            batches = [
                embed(self.config.source, [*batch], device) for batch in batched(indices, PROMPT_BATCH_SIZE)
            ]
        return torch.cat(batches).float().numpy(force=True)[[indices[prompt] for prompt in prompts]]

    def extract_values(self, data: Dataset, device: torch.device | None = None) -> Array:
        captions = data.captions
        assert captions is not None

        def embed_captions() -> Iterator[Array]:
            for batch in batched(captions, max(PROMPT_BATCH_SIZE, 2**22 // self.config.size)):
                yield self.embed(batch, device or torch.device("cpu"))

        key = chain([self.config.model_dump_json().encode()], (ascii(text).encode() for text in captions))
        return get_cached_array("captions", key, (len(data), self.config.size), embed_captions)


class SentenceEncoder(TextEncoder):
    """A sentence embedding, centered and whitened (Su et al., 2021), then a 1. The null row is all zeros.

    Whitening separates words that the encoder embeds close together, such as "left" and "right". It removes
    the directions in which no caption varies, whose weights in the network stay untrained.
    """

    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.mean = nn.Buffer(torch.zeros(config.size))
        self.whitening = nn.Buffer(torch.zeros(config.size, config.size))

    @property
    def null(self) -> Tensor:
        return torch.zeros(self.config.size + 1)

    def fit(self, data: Dataset) -> None:
        """Fine-tuning keeps the map that the network has learned, and adds the directions that it lacks."""
        embeddings = self.extract_values(data)
        if not self.whitening.any():
            total = sum(chunk.sum(0, dtype=np.float64) for _, chunk in iter_chunks(embeddings))
            self.mean.copy_(torch.tensor(total / len(data)))
        self.whitening.add_(_compute_whitening(embeddings, self.mean, self.whitening))

    def encode(self, values: Tensor) -> Tensor:
        return F.pad((values - self.mean) @ self.whitening, (0, 1), value=1.0)


class PipelineTextEncoder(TextEncoder):
    """The embeddings that a pipeline's denoiser takes, flattened. The null row is the empty prompt's."""

    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.empty_prompt = nn.Buffer(torch.zeros(config.size))

    @property
    def null(self) -> Tensor:
        return self.empty_prompt

    def encode(self, values: Tensor) -> Tensor:
        return values


def _compute_whitening(embeddings: Array, mean: Tensor, previous: Tensor) -> Tensor:
    """The symmetric whitening matrix, outside of the subspace that the matrix `previous` spans."""
    gains, basis = torch.linalg.eigh(previous.double())
    basis = basis[:, gains <= MIN_RELATIVE_GAIN * gains.max()]
    moment = torch.zeros_like(previous, dtype=torch.float64)
    for _, chunk in iter_chunks(embeddings):
        rows = (torch.tensor(chunk) - mean).double()
        moment += rows.T @ rows / len(embeddings)
    variances, rotation = torch.linalg.eigh(basis.T @ moment @ basis)
    basis, variances = basis @ rotation, variances.clamp(min=0)
    gains = variances.sqrt() / (variances + RIDGE * moment.trace().clamp(min=MIN_VARIANCE))
    scale = (len(mean) / (variances * gains**2).sum().clamp(min=1)).sqrt()  # to a mean square of 1
    whitening: Tensor = scale * basis * gains @ basis.T
    return whitening.float()


def _embed_sentences(source: Pretrained, prompts: list[str], device: torch.device) -> Tensor:
    """The mean over tokens of the first and last layers, at unit length. The first keeps words distinct."""
    tokenizer, encoder = _load_sentence_encoder(source)
    positions = getattr(encoder.config, "max_position_embeddings", MAX_TOKENS)  # T5 has no limit
    limit = min(MAX_TOKENS, tokenizer.model_max_length, positions)
    tokens = tokenizer(prompts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
    input_ids, mask = tokens["input_ids"].to(device), tokens["attention_mask"].to(device)
    states = encoder.to(device)(input_ids, attention_mask=mask, output_hidden_states=True).hidden_states
    first, last = (F.normalize((states[index].float() * mask[..., None]).sum(1)) for index in (0, -1))
    return F.normalize(first + last)


@cache
def _load_sentence_encoder(source: Pretrained) -> tuple[Any, Any]:
    transformers = import_optional("transformers", "text")
    model = source.load(transformers.AutoModel).eval()
    # T5 also holds a decoder, and CLIP an image encoder.
    encoder = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
    return source.load(transformers.AutoTokenizer), encoder
