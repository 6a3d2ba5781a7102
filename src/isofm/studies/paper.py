"""The study in the Iso-FM paper (Khan, arXiv:2604.04491), and the scales at which it can be run."""

from dataclasses import dataclass
from typing import Any

STEPS = (1, 2, 4)
GUIDANCE_SCALES = (2.5, 3.5, 4.5)
STRENGTH = 4.0
LABEL_DROPOUT = 0.15


@dataclass(frozen=True)
class Experiment:
    """A row of Table 1, with the paper's FID at `STEPS`, or None for the one that the paper did not run."""

    is_conditional: bool
    uses_ot: bool
    recipe: str
    fid: tuple[float, float, float] | None

    @property
    def setup(self) -> str:
        return ("conditional" if self.is_conditional else "unconditional") + ", OT" * self.uses_ot

    @property
    def method(self) -> str:
        return {"fm": "FM", "iso": "Iso-FM"}[self.recipe]

    @property
    def legend(self) -> str:
        return "OT + " * self.uses_ot + self.method

    @property
    def directory_name(self) -> str:
        return f"{self.setup.replace(', ', '-').lower()}-{self.recipe}"

    @property
    def settings(self) -> dict[str, Any]:
        penalty = {"strength": STRENGTH} if self.recipe == "iso" else {}
        return {"recipe": self.recipe, "coupling": "ot" if self.uses_ot else "independent", **penalty}


PAIRS = (
    (
        Experiment(True, False, "fm", (245.37, 78.82, 27.29)),
        Experiment(True, False, "iso", (83.85, 27.13, 15.54)),
    ),
    (Experiment(True, True, "fm", None), Experiment(True, True, "iso", (104.30, 17.76, 10.23))),
    (
        Experiment(False, False, "fm", (327.20, 98.29, 47.77)),
        Experiment(False, False, "iso", (143.67, 36.92, 25.05)),
    ),
    (
        Experiment(False, True, "fm", (249.09, 79.70, 42.47)),
        Experiment(False, True, "iso", (170.31, 36.69, 24.08)),
    ),
)
EXPERIMENTS = tuple(experiment for pair in PAIRS for experiment in pair)


@dataclass(frozen=True)
class Scale:
    """The size of a study.

    Attributes:
        settings: The settings of every run on images.
        toy_updates: The updates of each of the two runs in Figure 1.
        sample_count: The samples for each cell of the table.
        validation_size: The held-out images, and the samples, that select the guidance scale. With 0, each
            cell is the best of the scores logged during training, as in the paper.
        guidance_scales: The candidates for conditional runs.
        features: The default features; None for those that need no download.
    """

    settings: dict[str, Any]
    toy_updates: int
    sample_count: int
    validation_size: int
    guidance_scales: tuple[float, ...] = (1.0, 1.5, *GUIDANCE_SCALES)  # short runs may need less
    features: str | None = None


SCALES = {
    "paper": Scale(
        {"preset": "paper", "eval_count": 10, "eval_samples": 50_000},
        toy_updates=10_000,
        sample_count=50_000,
        validation_size=0,
        guidance_scales=GUIDANCE_SCALES,
        features="inception",
    ),
    "gpu": Scale(
        {"net": "dit-s/2", "batch_size": 256, "minutes": 10, "eval_count": 5, "eval_samples": 2_000},
        toy_updates=5_000,
        sample_count=10_000,
        validation_size=2_000,
    ),
    "cpu": Scale(
        {"net": "unet-s", "batch_size": 64, "updates": 2_500, "eval_count": 3, "eval_samples": 500},
        toy_updates=3_000,
        sample_count=2_000,
        validation_size=1_000,
    ),
    "smoke": Scale(
        {
            "net": "mlp-tiny",
            "batch_size": 8,
            "updates": 2,
            "compile": False,
            "eval_count": 1,
            "eval_samples": 8,
        },
        toy_updates=2,
        sample_count=8,
        validation_size=8,
        guidance_scales=(1.0, 2.5),
    ),
}
