"""What a GPU is given at load, and what is given up when something fails."""

import traceback
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import tetherlm
from tests.gpu.cards import CUDA
from tests.gpu.simulated import WHOLE_PATH, simulated_gpu
from tests.gpu.test_graphs import ONE_LAYER, on_the_gpu
from tests.models.comparing import EPISODES, assert_close, expected_logps, warnings_in
from tests.scenarios import assert_equal_to_rounding, record
from tests.tiny import tiny_model, tiny_tokenizer
from tests.tuning import tune
from tetherlm.distributed.devices import choose_dtype
from tetherlm.errors import InputError
from tetherlm.ops import kernels
from tetherlm.ops.kernel_check import AttentionShape, KernelCheck
from tetherlm.ops.logits import LogitTransform

SHORT = {"max_steps": 1, "dtype": "float32", "max_completion_length": 4}


def test_a_model_that_the_caller_loaded_gets_no_hub_kernels(gpu, qwen_folder, tmp_path):
    """transformers would fetch them at the next change of mode, now that the model is on a GPU."""
    model = AutoModelForCausalLM.from_pretrained(qwen_folder).train()
    tune(model.cuda(), tmp_path, tokenizer=tiny_tokenizer(), device="cuda", **SHORT)
    model.train()
    assert record(tmp_path)["path"] == WHOLE_PATH and not gpu.hub_kernels


def test_bfloat16_is_refused_before_sm_80_and_is_not_the_default_there(qwen_folder):
    with simulated_gpu(75):
        assert choose_dtype("auto", torch.device("cuda")) == torch.float32
        with pytest.raises(InputError, match=r"bfloat16.*8\.0.*T4.*--dtype float32"):
            tetherlm.generate(qwen_folder, "abc", device="cuda", dtype="bfloat16")
    with simulated_gpu(80):
        assert choose_dtype("auto", torch.device("cuda")) == torch.bfloat16


def test_heads_too_wide_for_a_t4_attend_in_two_halves_with_the_same_result():
    layer = AttentionShape(2, 1, 256, 256, 1 / 16, has_sinks=True)
    with simulated_gpu(75), mock.patch.object(kernels.flex, "attend", wraps=kernels.flex.attend) as attend:
        check = KernelCheck(frozenset([layer]), 8, LogitTransform(), torch.float32, CUDA)
        with mock.patch.object(kernels.flex, "compiled", lambda function, **_: function):
            assert check.error(kernels.GPU, "tree_attention") < 1e-4
    assert [call.args[2].shape[3] for call in attend.call_args_list] == [128, 128]


def is_called_from(*files):
    return any(frame.f_code.co_filename.endswith(files) for frame, _ in traceback.walk_stack(None))


def replace_kernel(monkeypatch, name, change):
    """`change` gets the kernel's result."""
    kernel = getattr(kernels.GPU, name)
    changed = {name: lambda *args, **kwargs: change(kernel(*args, **kwargs))}
    monkeypatch.setattr(kernels, "GPU", replace(kernels.GPU, **changed))


@pytest.mark.parametrize("name", ["tile_gradient", "sample"])
def test_a_kernel_that_misses_only_through_the_whole_model_goes_alone(gpu, name, monkeypatch, caplog):
    def wrong_in_a_model(result):
        if is_called_from("ops/kernel_check.py"):
            return result
        return (result[0], result[1] * 1.5) if name == "sample" else result * 1.5

    with monkeypatch.context() as patch:
        replace_kernel(patch, name, wrong_in_a_model)
        offered = {name for name, kernel in vars(kernels.GPU).items() if kernel}
        route = on_the_gpu(tiny_model(**ONE_LAYER).bfloat16()).route
    assert str(route) == WHOLE_PATH and set(route.kernels) == offered - {name}
    [warning] = warnings_in(caplog)
    assert f"without the kernel for {name}" in warning


@pytest.fixture(scope="module")
def on_the_cpu(qwen_folder, tmp_path_factory):
    return tune(qwen_folder, tmp_path_factory.mktemp("run"), **SHORT).output_dir


@pytest.mark.parametrize("name", ["tree_attention", "tile_gradient", "sample"])
def test_a_kernel_that_fails_after_load_goes_alone(name, qwen_folder, on_the_cpu, tmp_path, monkeypatch):
    def failing_later(result):
        if is_called_from("/check.py", "memory/costs.py"):
            return result
        raise torch._dynamo.exc.TorchDynamoException("out of resource: shared memory")

    with simulated_gpu(), monkeypatch.context() as patch:
        replace_kernel(patch, name, failing_later)
        tune(qwen_folder, tmp_path, device="cuda", **SHORT)
    assert_equal_to_rounding(tmp_path, on_the_cpu)
    [warning] = [one for one in record(tmp_path)["warnings"] if "Running without" in one]
    assert f"the kernel for {name}" in warning and "shared memory" in warning
    assert record(tmp_path)["path"] == WHOLE_PATH


def test_a_capture_that_fails_after_load_is_given_up(qwen_folder, on_the_cpu, tmp_path, monkeypatch):
    def waiting_later(result):
        if not is_called_from("/check.py"):
            result[1].sum().item()
        return result

    with simulated_gpu(), monkeypatch.context() as patch:
        replace_kernel(patch, "sample", waiting_later)
        tune(qwen_folder, tmp_path, device="cuda", **SHORT)
    assert_equal_to_rounding(tmp_path, on_the_cpu)
    [warning] = [one for one in record(tmp_path)["warnings"] if "Running without" in one]
    assert "without CUDA graphs" in warning and "not permitted" in warning
    assert record(tmp_path)["path"] == "fast, kernels, compiled layers"


def test_padding_changes_no_score_and_the_reference_and_the_policy_share_a_mask(gpu):
    options = {"tokenizer": tiny_tokenizer(), "device": "cuda", "dtype": "float32"}
    with tetherlm.Trainer(tiny_model("gemma2"), **options) as trainer:
        groups, gaps = [EPISODES[:4], EPISODES[4:]], []
        expected = [expected_logps(tiny_model("gemma2"), group) for group in groups]
        kernels.flex.block_mask.cache_clear()
        with torch.inference_mode():
            reference = trainer.logprobs(groups, reference=True)

        def loss(index, logprobs):
            gaps.append(torch.cat(logprobs).detach() - torch.cat(reference[index]))
            assert_close(torch.cat(logprobs), expected[index])
            return torch.cat(logprobs).sum()

        trainer.forward_backward(groups, loss)
    assert not torch.cat(gaps).any()
    # One for the layer with a window, and one for the layer without.
    assert kernels.flex.block_mask.cache_info()[:2] == (2, 2)
