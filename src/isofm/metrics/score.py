"""Metric values together with their evaluation protocol."""

from dataclasses import asdict, dataclass
from typing import Any

from isofm.flow.sampling import EVALUATIONS_PER_STEP


@dataclass(frozen=True)
class Score:
    """The metrics of one sample set. Two scores are comparable only if features and both sizes agree.

    Attributes:
        features: The name of the feature space; "standardised" for vectors and tables.
        samples, references: The sizes of the two sets. A mu/sigma file does not record its size.
        solver, steps, nfe, guidance: The sampling settings; None for existing samples. `steps` is the
            requested count, and `nfe` is the true cost of a sample.
        seed: The seed of the noise, or of the subset of existing samples.
        values: The metrics by name, with the primary distance first.
        resolution: "HxW" for images; None for other data.
        caution: Why the primary distance is unreliable at these sizes, or None.
    """

    features: str
    samples: int
    references: int | None
    solver: str | None
    steps: int | None
    nfe: int | None
    guidance: float | None
    seed: int
    values: dict[str, float]
    resolution: str | None = None
    caution: str | None = None

    @property
    def distance_name(self) -> str:
        """The name of the primary metric: "fid" for the standard network only, "fd" or "wasserstein"."""
        return next(name for name in ("fid", "fd", "wasserstein") if name in self.values)

    @property
    def distance(self) -> float:
        """The value of the primary metric; lower is better."""
        return self.values[self.distance_name]

    @property
    def steps_taken(self) -> int:
        """The step count that served the request `steps`; 0 for existing samples."""
        if self.nfe is None or self.solver is None:
            return 0
        return self.nfe // (EVALUATIONS_PER_STEP[self.solver] * (1 if self.guidance == 1 else 2))

    def as_dict(self) -> dict[str, Any]:
        """The fields as plain JSON values; `Score(**score.as_dict())` is the same score."""
        return asdict(self)
