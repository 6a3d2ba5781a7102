"""The on-disk cache of reference summaries, keyed by the data's content and the features."""

import hashlib

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from isofm.data import Dataset
from isofm.data.storage import get_cache_directory
from isofm.metrics.distances import Moments
from isofm.metrics.features import Features
from isofm.metrics.summary import MAX_PAIRWISE_ROWS, ExampleStream, Summary, compute_summary
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import log
from isofm.utils.files import write_atomically

CACHE_VERSION = 1  # increment it when the meaning of a summary changes


def get_cached_summary(data: Dataset, features: Features, group: ProcessGroup) -> Summary:
    """The summary of all of `data` in `features`, which is computed and stored on a cache miss."""
    stream = ExampleStream.from_array(data.examples)
    if features.fingerprint is None:
        return compute_summary(stream, features, group)
    key_parts = CACHE_VERSION, MAX_PAIRWISE_ROWS, features.name, features.fingerprint
    key = " ".join(map(str, (*key_parts, data.compute_fingerprint())))
    file_name = f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"
    # Only the main process reads the cache, because machines need not share one.
    summary: Summary | None = group.all_gather(_read_summary(file_name) if group.is_main_process else None)[0]
    if summary is None:
        summary = compute_summary(stream, features, group)
        if group.is_main_process:
            _write_summary(file_name, summary)
    return summary


def _read_summary(file_name: str) -> Summary | None:
    try:
        tensors = load((get_cache_directory("references") / file_name).read_bytes())
    except (OSError, SafetensorError):  # a missing or corrupt file is a cache miss
        return None
    count, features = int(tensors["count"]), tensors["features"]
    return Summary(count, Moments(count, tensors["mean"], tensors["scatter"]), features, features[:, :0])


def _write_summary(file_name: str, summary: Summary) -> None:
    assert summary.moments
    tensors = {"mean": summary.moments.mean, "scatter": summary.moments.scatter, "features": summary.features}
    try:
        with write_atomically(get_cache_directory("references") / file_name) as temporary:
            temporary.write_bytes(save({"count": torch.tensor(summary.count), **tensors}))
    except OSError as error:
        log.warning(
            "The reference statistics were not cached (%s). Set ISOFM_CACHE to a writable directory.", error
        )
