"""Images in the latent space of a frozen diffusers VAE."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any, Self

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor

from isofm.data import Dataset, Schema
from isofm.data.cache import get_cached_array
from isofm.data.storage import Array, iter_chunks
from isofm.processors.base import DataProcessor
from isofm.processors.pixels import PixelProcessor
from isofm.utils.errors import IsofmError, format_parameter, import_optional, log
from isofm.utils.pretrained import Pretrained

BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}  # the first layer has over a hundred channels at full size


class VaeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    source: Pretrained
    channels: PositiveInt
    image_channels: PositiveInt
    downscale: PositiveInt

    @classmethod
    def from_pretrained(cls, source: Pretrained) -> Self:
        config = source.read_json("config.json")
        if (name := config.get("_class_name")) != "AutoencoderKL":
            raise IsofmError(f"The VAE must be a diffusers AutoencoderKL, but {source.name} holds {name!r}.")
        return cls(
            source=source,
            channels=config["latent_channels"],
            image_channels=config["in_channels"],
            downscale=2 ** (len(config["block_out_channels"]) - 1),
        )


class LatentProcessor(DataProcessor):
    """uint8 (H, W, C) <-> the mode of the VAE's posterior, scaled as its pipelines scale it.

    An RGB VAE encodes an alpha channel as a second, gray image, whose latents follow the color's.
    """

    def __init__(self, schema: Schema, config: VaeConfig) -> None:
        super().__init__(schema)
        self.config, self.pixels = config, PixelProcessor(schema)
        self.has_alpha = schema.is_image and (schema.shape[2], config.image_channels) == (4, 3)
        if not (self.has_alpha or (schema.is_image and schema.shape[2] in (1, config.image_channels))):
            raise IsofmError(
                f"{format_parameter('vae')} needs uint8 images with 1 or {config.image_channels} channels, "
                f"got {schema.dtype} examples of shape {schema.shape}."
            )
        if any(side % config.downscale for side in schema.shape[:2]):
            raise IsofmError(
                f"This VAE needs sides that are multiples of {config.downscale}, got {schema.shape[:2]}. "
                f"Set {format_parameter('resolution')}."
            )

    @property
    def model_shape(self) -> tuple[int, ...]:
        channels = self.config.channels * (2 if self.has_alpha else 1)
        return channels, *(side // self.config.downscale for side in self.schema.shape[:2])

    def get_frozen_modules(self) -> list[torch.nn.Module]:
        return [load_vae(self.config.source)]

    def encode(self, examples: Tensor) -> Tensor:
        parts = self.pixels.encode(examples).split(self.config.image_channels, dim=1)
        return torch.cat([self._encode_images(images) for images in parts], dim=1)

    def decode(self, x: Tensor) -> Tensor:
        images, *alpha = map(self._decode_latents, x.split(self.config.channels, dim=1))
        if self.schema.shape[2] == 1:
            images = images.mean(1, keepdim=True)
        return self.pixels.decode(torch.cat([images, *(gray.mean(1, keepdim=True) for gray in alpha)], dim=1))

    def _encode_images(self, images: Tensor) -> Tensor:
        vae = self._get_vae(images.device)
        images = images.expand(-1, self.config.image_channels, -1, -1)
        latents = torch.cat([vae.encode(batch).latent_dist.mode() for batch in self._split(images)])
        return (latents - (vae.config.shift_factor or 0)) * float(vae.config.scaling_factor)

    def _decode_latents(self, x: Tensor) -> Tensor:
        vae = self._get_vae(x.device)
        latents = x / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        return torch.cat([vae.decode(batch).sample for batch in self._split(latents)])

    def precompute_latents(self, data: Dataset, device: torch.device) -> Array:
        def encode_chunks() -> Iterator[Array]:
            log.info(f"Encoding {len(data):,} images with {self.config.source.name}. The result is cached.")
            for _, chunk in iter_chunks(data.examples):
                yield self.encode(torch.tensor(chunk, device=device)).numpy(force=True)

        contents = (chunk.tobytes() for _, chunk in iter_chunks(data.examples))
        key = chain([self.config.model_dump_json().encode()], contents)
        return get_cached_array("latents", key, (len(data), *self.model_shape), encode_chunks)

    def _get_vae(self, device: torch.device) -> Any:
        if torch.compiler.is_exporting():
            return load_vae(self.config.source)
        with torch.inference_mode(False):  # weights that sampling loaded must stay exportable
            return load_vae(self.config.source).to(device)

    def _split(self, batch: Tensor) -> tuple[Tensor, ...]:
        if torch.compiler.is_exporting():  # the batch size is symbolic
            return (batch,)
        height, width, _ = self.schema.shape
        size = max(1, BATCH_PIXELS.get(batch.device.type, 2**19) // (height * width))
        return torch.split(batch, size)


@cache
def load_vae(source: Pretrained) -> Any:
    return source.load(import_optional("diffusers", "diffusers").AutoencoderKL).requires_grad_(False).eval()
