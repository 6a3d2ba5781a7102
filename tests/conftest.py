import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))  # for the problems in known_truth.py
settings.register_profile("fast", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("fast")
torch.set_num_threads(1)  # the tests run in parallel, one process per core


@pytest.fixture(autouse=True)
def _seed_rng(request):
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache_of_shared_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOFM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache") / "isofm"
    monkeypatch.setenv("ISOFM_CACHE", str(directory))
    return directory
