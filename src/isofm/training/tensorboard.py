"""Training records as TensorBoard events."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


class TensorBoardCallback:
    """Writes scalars and previews under `run_path`. Events after `update` belong to lost updates."""

    def __init__(self, run_path: Path, update: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # it needs the extra

        self.writer = SummaryWriter(str(run_path / "tensorboard"), purge_step=update + 1)

    def __call__(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            if name == "preview":
                with Image.open(value) as image:
                    pixels = np.array(image.convert("RGB"))
                self.writer.add_image(name, pixels, record["update"], dataformats="HWC")
            elif name != "update":
                self.writer.add_scalar(name, value, record["update"])
        self.writer.flush()

    def __del__(self) -> None:
        self.writer.close()  # it owns a thread and an open file
