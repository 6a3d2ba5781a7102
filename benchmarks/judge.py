"""An external judge: a program `score SAMPLES.npz REFERENCE.npz` that prints its metrics as JSON."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Judge:
    program: Path

    def score(self, images: np.ndarray, reference: np.ndarray) -> dict[str, float]:
        """Both are uint8, N x H x W x C. The metrics include `fd` and `recall`."""
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, "samples.npz"), Path(directory, "reference.npz")]
            for path, array in zip(paths, (images, reference), strict=True):
                np.savez(path, images=array)
            return json.loads(subprocess.check_output([sys.executable, self.program, *paths]))
