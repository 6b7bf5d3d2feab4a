import gc
import importlib
import os
import secrets
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.corpus.cluster import Cluster, server_programs

# Test models are tiny, and the suite runs one worker a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Without a GPU, Triton's kernels run in its interpreter. This must be set before anything imports Triton.
if not importlib.import_module("torch").cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Searching the libraries' objects for cycles, again and again, took a tenth of the suite's time."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which is not part of the project."""
    folder = Path(os.environ.get("TETHERLM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public data in {folder}")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved tiny Llama with its tokenizer. Tests must not change it."""
    from tests.tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@cache
def _unbroken(inputs, scenario, **changes):
    from tests.scenarios import train

    return train(inputs, scenario, inputs / "-".join(map(str, [scenario, *changes.values()])), **changes)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    from tests.scenarios import make_inputs

    return make_inputs(tmp_path_factory.mktemp("scenario-inputs"))


@pytest.fixture
def unbroken(inputs):
    """A scenario's unbroken run is made once in a test process, for all the tests that compare with it."""
    return lambda scenario, **changes: _unbroken(inputs, scenario, **changes).output_dir


@pytest.fixture(scope="session")
def cluster():
    if server_programs() is None or find_spec("psycopg") is None:
        reason = "no PostgreSQL server (install the postgresql package) or no psycopg"
        (pytest.fail if os.environ.get("TETHERLM_REQUIRE_SERVICES") == "1" else pytest.skip)(reason)
    with Cluster() as running:
        yield running


@pytest.fixture
def postgres_store(cluster):
    return f"{cluster.url}#{secrets.token_hex(4)}"


@pytest.fixture(params=["folder", "postgres"])
def store(request, tmp_path):
    """An unused store, on each back end in turn."""
    return str(tmp_path / "store") if request.param == "folder" else request.getfixturevalue("postgres_store")
