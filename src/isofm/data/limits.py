"""Size limits. Larger inputs are rejected before memory is allocated for them."""

from isofm.utils.errors import IsofmError

IMAGE_SIDE = 2048  # of the images that a model generates
FILE_PIXELS = 160_000_000  # of one image, before it is resized
EXAMPLE_VALUES = 1_000_000  # of one array or table row: each has scaler statistics in the model file
EXAMPLE_AXES = 6
CLASSES = 100_000
CONDITION_VALUES = 65_536
GRID_PIXELS = 64_000_000
LARGEST_EXACT_INTEGER = 2**53  # in float64


def check_limit(limit: int, size: int, unit: str, remedy: str) -> None:
    """Raise an `IsofmError` that names `size`, its `unit` and the `remedy` if `size` exceeds `limit`."""
    if size > limit:
        raise IsofmError(f"{size:,} {unit} is above the limit of {limit:,}. {remedy}")
