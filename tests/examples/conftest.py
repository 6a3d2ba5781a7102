import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
NAME_WIDTH = 28  # of the first column of every example's table


@pytest.fixture
def load_example():
    """Return the globals of an example script, without running its `main`."""
    return lambda name: runpy.run_path(str(EXAMPLES_DIRECTORY / name))


@pytest.fixture
def run_example(load_example, capsys):
    """Run an example, and parse its table into a {steps: score} dict for each row, flow matching first."""

    def run_and_parse(name, *arguments):
        load_example(name)["main"](list(map(str, arguments)))
        header, *rows = (line[NAME_WIDTH:].split() for line in capsys.readouterr().out.splitlines())
        return [dict(zip(map(int, header[: len(row)]), map(float, row), strict=True)) for row in rows]

    return run_and_parse


@pytest.fixture
def images_path(tmp_path):
    """Grayscale 8 x 8 images whose class sets a vertical gradient and whose brightness is random."""
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    gradients = (2 * labels[:, None, None, None] - 1) * np.linspace(-40, 40, 8)[:, None, None]
    images = rng.uniform(60, 195, (600, 1, 1, 1)) + gradients + rng.normal(0, 4, (600, 8, 8, 1))
    np.savez(tmp_path / "images.npz", images=images.clip(0, 255).astype(np.uint8), labels=labels)
    return tmp_path / "images.npz"
