"""The power spectrum of fields, in octave bands of spatial frequency."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isofm.data import Schema
from isofm.metrics.summary import ExampleStream
from isofm.utils.distributed import ProcessGroup

Powers = NDArray[np.float64]


def compute_band_powers(fields: NDArray[Any]) -> Powers:
    """The variance of (N, H, W, C) `fields` in each band, (N, bands, C). The bands sum to a field's variance.

    Band b holds the frequencies from 2^b to below 2^(b + 1) cycles along the longer side.
    """
    height, width = fields.shape[1:3]
    vertical, horizontal = (np.fft.fftfreq(side) * max(height, width) for side in (height, width))
    cycles = np.hypot(vertical[:, None], horizontal).ravel()
    bands = np.frexp(cycles + 1e-9)[1] - 1  # floor(log2), and negative for the mean
    is_in_band = bands == np.arange(bands.max() + 1)[:, None]
    power = np.abs(np.fft.fft2(fields.astype(np.float64), axes=(1, 2), norm="forward")) ** 2
    return np.asarray(is_in_band @ power.reshape(len(fields), height * width, -1))


class SpectrumMeter:
    """Measures the fields of `source` as `stream` yields them, so that samples are generated only once."""

    def __init__(self, source: ExampleStream, schema: Schema) -> None:
        self.stream = ExampleStream(source.count, self._iter_batches)
        self._source, self._schema, self._total = source, schema, np.zeros(())

    def _iter_batches(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        for batch in self._source.iter_batches(start, stop):
            self._total = self._total + compute_band_powers(self._schema.to_channels_last(batch)).sum(0)
            yield batch

    def get_mean_powers(self, group: ProcessGroup) -> Powers:
        """(bands, C), once the processes of `group` have together read the stream."""
        return np.asarray(sum(group.all_gather(self._total)) / self.stream.count)


def compute_mean_powers(stream: ExampleStream, schema: Schema) -> Powers:
    """The mean band powers of a whole stream, (bands, C)."""
    meter = SpectrumMeter(stream, schema)
    for _ in meter.stream.iter_batches(0, stream.count):
        pass
    return meter.get_mean_powers(ProcessGroup())


def compare_powers(samples: Powers, reference: Powers) -> dict[str, float]:
    """The ratio "power_K" of the band from K cycles, averaged over the channels that have power in it."""
    has_power = reference > 1e-12 * reference.sum(0)  # above rounding error
    return {
        f"power_{2**band}": float(np.mean(samples[band, channels] / reference[band, channels]))
        for band, channels in enumerate(has_power)
        if channels.any()
    }
