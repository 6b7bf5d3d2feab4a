from importlib.util import find_spec

import pytest
import torch

from tests.ops.kernels.conftest import arithmetic_as_on_a_gpu, kernels  # noqa: F401  (fixtures)
from tests.tiny import save_tiny

# The stand-ins need Triton, and would get in the way of a real GPU.
collect_ignore_glob = ["*"] if torch.cuda.is_available() or not find_spec("triton") else []


@pytest.fixture
def gpu():
    from tests.gpu.simulated import simulated_gpu

    with simulated_gpu() as simulated:
        yield simulated
    assert not simulated.hub_kernels


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen"), "qwen2", num_hidden_layers=1)
