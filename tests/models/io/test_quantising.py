import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tetherlm
from tests.models.comparing import EPISODES, assert_close, expected_logps
from tests.scenarios import StopError, assert_same_weights, record, stop_after
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import logged, tune
from tetherlm.errors import InputError
from tetherlm.models.io import quantising
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode

QLORA = {"lora_r": 2, "load_in_4bit": True, "learning_rate": 0.01}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    return save_tiny(tmp_path_factory.mktemp("base"), **WIDE)


def in_four_bits(base):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    module = AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map={"": "cpu"})
    quantising.prepare_layers(module, torch.float32)
    return module


def test_qlora_starts_at_no_kl_resumes_and_merges_into_what_was_trained(base, tmp_path):
    adapter = tune(base, tmp_path / "run", **QLORA).model_dir
    first, *_, last = logged(tmp_path / "run")
    assert first["kl"] == 0 != last["kl"] and record(tmp_path / "run")["path"] == "fast"
    sample = logged(tmp_path / "run", "samples")[-1]
    quantised = in_four_bits(base)
    episode = Episode(sample["prompt_ids"], sample["completion_ids"])
    assert sample["ref_logprob"] == pytest.approx(expected_logps(quantised, [episode]).sum().item(), abs=1e-3)

    expected = expected_logps(PeftModel.from_pretrained(quantised, adapter), EPISODES)
    merged = AutoModelForCausalLM.from_pretrained(tetherlm.merge(adapter, tmp_path / "merged"))
    assert not quantising.is_quantised(merged) and not quantising.stored_method(merged.config)
    assert_close(expected_logps(merged, EPISODES), expected)
    options = {"num_generations": 3, "max_completion_length": 6, "device": "cpu"}
    assert tetherlm.generate(adapter, "a", **options) == tetherlm.generate(
        tmp_path / "merged", "a", **options
    )

    with pytest.raises(StopError):
        tune(base, tmp_path / "stopped", callback=stop_after(1), **QLORA)
    tune(base, tmp_path / "stopped", **QLORA)
    assert_same_weights(tmp_path / "stopped", tmp_path / "run")


def test_a_quantised_folder_trains_under_an_adapter_only(base, tmp_path):
    in_four_bits(base).save_pretrained(folder := tmp_path / "quantised")
    tiny_tokenizer().save_pretrained(folder)
    with pytest.raises(InputError, match="Set --lora-r"):
        tune(folder, tmp_path / "run")
    adapter = tune(folder, tmp_path / "run", lora_r=2, dtype="bfloat16", max_steps=1).model_dir
    assert logged(tmp_path / "run")[0]["kl"] == 0
    merged = load_file(tetherlm.merge(adapter, tmp_path / "merged") / "model.safetensors")
    assert merged.keys() == load_file(Path(base, "model.safetensors")).keys()


def test_four_bits_need_an_adapter_and_a_model_on_disk(base, tmp_path):
    with pytest.raises(InputError, match="Set --lora-r"):
        tune(base, tmp_path, load_in_4bit=True)
    with pytest.raises(InputError, match="loaded model cannot be put into 4 bits"):
        tune(tiny_model(), tmp_path, tokenizer=tiny_tokenizer(), **QLORA)


def test_eight_bit_floats_are_widened_with_their_scales_or_refused(tmp_path):
    folder = Path(save_tiny(tmp_path / "fp8"))
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[f"{name}_scale_inv"] = scale.expand(*(size // 16 for size in weights[name].shape)).clone()
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))
    source = ModelSource(str(folder))
    on_a_gpu = quantising.loading_options(source.config, False, torch.bfloat16, torch.device("cuda"))
    assert on_a_gpu["config"].quantization_config["dequantize"]
    tuned = AutoModelForCausalLM.from_pretrained(
        tune(folder, tmp_path / "run", max_steps=1, learning_rate=0).model_dir
    )
    assert not quantising.stored_method(tuned.config)
    assert (expected_logps(tuned, EPISODES) - expected_logps(tiny_model(), EPISODES)).abs().max() < 0.3

    loaded = tiny_model()
    loaded.model.layers[0].mlp.up_proj.to(torch.float8_e4m3fn)
    with pytest.raises(InputError, match="8-bit floats"):
        tune(loaded, tmp_path / "loaded", tokenizer=tiny_tokenizer())


def test_importing_bitsandbytes_asks_for_no_hub_kernel(tmp_path, monkeypatch):
    """The real one is imported already, and asks only on some processors."""
    kernels, asked = pytest.importorskip("kernels"), []
    (tmp_path / "bitsandbytes.py").write_text(
        "import kernels\ngemm = kernels.get_kernel('a/b').gemm_4bit_forward"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kernels, "get_kernel", asked.append)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("bitsandbytes", None)
        quantising.import_bitsandbytes_offline()
        assert sys.modules["bitsandbytes"].gemm is None and not asked
