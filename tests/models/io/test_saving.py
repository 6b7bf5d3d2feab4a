import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.models.comparing import EPISODES, TILE, assert_close, expected_logps, routed
from tests.tiny import CHAT_TEMPLATE, save_tiny, tiny_model, tiny_tokenizer
from tetherlm.models.io.adapters import add_lora
from tetherlm.models.io.saving import save_model
from tetherlm.models.io.source import ModelSource


def files_of(module, chat=False):
    return ModelSource(module, tiny_tokenizer(chat=chat)).files_to_save()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "tied"), [("llama", False), ("llama", True), ("gpt2", True), ("mixtral", False)]
)
def test_master_weights_are_what_stock_transformers_loads(family, tied, dtype, tmp_path):
    module = tiny_model(family, tie_word_embeddings=tied)
    masters = {name: weight.detach().clone() for name, weight in module.named_parameters()}
    module.bfloat16()
    in_use = [(weight.data_ptr(), weight.dtype) for weight in module.parameters()]
    save_model(tmp_path, routed(module).module, files_of(module, chat=True), dtype, masters)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = {name: weight.to(dtype) for name, weight in masters.items()}
    torch.testing.assert_close(dict(loaded.named_parameters()), expected, atol=0, rtol=0)
    assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == tied
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == CHAT_TEMPLATE
    # CUDA graphs hold these addresses.
    assert [(weight.data_ptr(), weight.dtype) for weight in module.parameters()] == in_use


def test_generation_settings_are_kept_even_if_transformers_would_refuse_them(tmp_path):
    module = tiny_model()
    module.generation_config.eos_token_id, module.generation_config.temperature = [1, 6], 0.6
    save_model(tmp_path, module, files_of(module), torch.float32, {})
    for kept in (module, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert (kept.generation_config.eos_token_id, kept.generation_config.temperature) == ([1, 6], 0.6)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_loads_from_anywhere_merges_and_trains_on(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = ModelSource(save_tiny("base", family, tie_word_embeddings=True))
    model = routed(add_lora(source.load(torch.float32), 4, 8, None, seed=0))
    model.score(EPISODES, 1.0, TILE)[0].sum().backward()
    torch.optim.SGD(model.module.parameters(), 0.01).step()
    trained, folder = model.score(EPISODES, 1.0, TILE)[0], tmp_path / "adapter"
    assert (trained - expected_logps(source.load(torch.float32), EPISODES)).abs().max() > 0.1
    save_model(folder, model.module, source.files_to_save(), torch.float32, {})
    assert all("lora_" in name for name in load_file(folder / "adapter_model.safetensors"))

    monkeypatch.chdir(folder)
    assert_close(expected_logps(AutoModelForCausalLM.from_pretrained(folder), EPISODES), trained)
    again = ModelSource(str(folder))
    module = again.load(torch.float32)
    assert again.is_adapter
    assert all(weight.requires_grad == ("lora_" in name) for name, weight in module.named_parameters())
    assert_close(expected_logps(module.merge_and_unload(), EPISODES), trained)


def test_a_failed_save_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    module = tiny_model()
    monkeypatch.setattr(module, "save_pretrained", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_model(tmp_path, module, files_of(module), torch.bfloat16, {})
    torch.testing.assert_close(module.state_dict(), tiny_model().state_dict(), atol=0, rtol=0)
