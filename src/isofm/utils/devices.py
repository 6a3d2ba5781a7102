"""Device selection and capabilities."""

import torch

from isofm.utils.errors import IsofmError


def select_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, or else the best available: CUDA, then MPS, then the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = ["cpu"]
    if accelerator is not None:
        numbered = (f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))
        available = [accelerator.type, *numbered, "cpu"]
    name = available[0] if name is None else str(name)
    if name not in available:
        raise IsofmError(f"There is no device {name!r} on this machine. Choose from: {', '.join(available)}.")
    # Each thread has its own current GPU, so a bare "cuda" would mean another one to a worker.
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else torch.device(name)


def retain_freed_memory() -> None:
    """Avoid the page faults of reallocating activations from the operating system at every pass.

    glibc keeps freed blocks up to the size of the largest that it has freed, if that was under 32 MiB
    (mallopt(3), M_MMAP_THRESHOLD). To any other allocator this is one untouched block, freed at once.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def supports_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has native bfloat16 multiplication; emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
