import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tetherlm
from tests.models.comparing import EPISODES, assert_close, expected_logps
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tetherlm.distributed.devices import choose_device, choose_dtype
from tetherlm.errors import InputError
from tetherlm.models.io.adapters import add_lora
from tetherlm.models.io.source import ModelSource


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(tmp_path):
    return Path(save_tiny(tmp_path / "model"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_making_a_source_reads_no_weights(folder):
    (folder / "model.safetensors").write_bytes(b"cut short")
    source = ModelSource(str(folder))
    assert (source.limit, source.is_adapter, source.tokenizer.eos_token) == (128, False, "<end>")
    with pytest.raises(InputError, match="Cannot load the model"):
        source.load(torch.float32)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nobody/no-such-model", r"Cannot load the model 'nobody/no-such-model'.*Hugging Face name"),
        ("not a name", "Cannot load the model 'not a name'"),
        ("./missing", "no such folder"),
        ("runs/first/model", "no such folder"),
        ("", "no such folder"),
        (".", "holds no config.json"),
    ],
)
def test_a_name_that_is_no_model(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message) as caught:
        ModelSource(name)
    assert "\n" not in str(caught.value)


def test_pickled_weights_are_refused(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="must be safetensors"):
        ModelSource(str(folder)).load(torch.float32)


def test_a_pickled_adapter_is_refused(folder, tmp_path):
    adapted = add_lora(ModelSource(str(folder)).load(torch.float32), 2, 2, None, seed=0)
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    with pytest.raises(InputError, match=r"no adapter_model\.safetensors"):
        ModelSource(str(tmp_path / "adapter")).load(torch.float32)


def test_a_models_own_code_is_not_run_unasked(folder):
    marker = folder / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    edit_json(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.OwnConfig"})
    with pytest.raises(InputError, match="--trust-remote-code"):
        ModelSource(str(folder))
    assert not marker.exists()


def test_missing_weights_do_not_start_at_random(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"no weights for lm_head\.weight"):
        ModelSource(str(folder)).load(torch.float32)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_folder_without_a_tokenizer(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"holds no tokenizer.*save_pretrained"):
        ModelSource(str(tmp_path))
    assert ModelSource(str(tmp_path), tiny_tokenizer()).limit == 128


def test_a_model_that_is_not_causal(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(InputError, match="is a t5 model"):
        ModelSource(str(tmp_path))


def test_a_loaded_model_is_used_itself_and_needs_its_tokenizer():
    module = tiny_model().train()
    assert ModelSource(module, tiny_tokenizer()).load(torch.float32) is module
    assert not module.training
    with pytest.raises(InputError, match="needs its tokenizer"):
        ModelSource(module)
    with pytest.raises(InputError, match="model is a Linear"):
        ModelSource(torch.nn.Linear(1, 1))


def test_a_soft_cap_survives_loading(tmp_path):
    ids = torch.tensor([[4, 5, 6, 7]])
    loaded = ModelSource(save_tiny(tmp_path, "gemma2")).load(torch.float32)
    assert torch.equal(loaded(ids).logits, tiny_model("gemma2")(ids).logits)


def test_the_fingerprint_follows_weights_and_template_but_not_precision(folder):
    source = ModelSource(str(folder))
    module = source.load(torch.float32)
    first = source.fingerprint(module)
    assert source.fingerprint(source.load(torch.bfloat16)) == first
    assert ModelSource(module, tiny_tokenizer(chat=True)).fingerprint(module) != first
    module.lm_head.weight.data[3, 3] += 1
    assert source.fingerprint(module) != first


def test_devices_and_precisions(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    cpu = choose_device("auto")
    assert (cpu.type, choose_dtype("auto", cpu), choose_dtype("bfloat16", cpu)) == (
        "cpu",
        torch.float32,
        torch.bfloat16,
    )
    with pytest.raises(InputError, match=r"needs GPU 1.*--device cpu"):
        choose_device("cuda:1")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into an empty Hub cache, as if it had been downloaded."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def under(folder, name, revision="main"):
        cached, commit = (
            tmp_path / "hub" / f"models--{name.replace('/', '--')}",
            hashlib.sha1(revision.encode()).hexdigest(),
        )
        shutil.copytree(folder, cached / "snapshots" / commit)
        (cached / ".no_exist" / commit).mkdir(parents=True)
        if not Path(folder, "config.json").exists():
            (cached / ".no_exist" / commit / "config.json").touch()
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / revision).write_text(commit)
        return name

    return under


def test_a_hub_adapter_brings_its_tokenizer_and_its_bases_revision(folder, tmp_path, publish):
    publish(folder, "org/base")
    publish(save_tiny(tmp_path / "older", seed=5), "org/base", "older")
    adapted = add_lora(tiny_model(seed=5), 2, 2, None, seed=0)
    adapted.save_pretrained(tmp_path / "adapter")
    tiny_tokenizer(chat=True).save_pretrained(tmp_path / "adapter")
    edit_json(
        tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="org/base", revision="older"
    )
    source = ModelSource(publish(tmp_path / "adapter", "org/adapter"))
    assert source.tokenizer.chat_template
    assert_close(expected_logps(source.load(torch.float32), EPISODES), expected_logps(adapted, EPISODES))


def test_a_hub_model_with_only_pickled_weights_never_reaches_the_converter(folder, publish, monkeypatch):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    source = ModelSource(publish(folder, "org/pickled"))
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", pytest.fail)
    with pytest.raises(InputError, match="must be safetensors"):
        source.load(torch.float32)


def test_yarn_extends_the_limit(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    model = save_tiny(tmp_path, max_position_embeddings=32, rope_parameters=yarn)
    assert ModelSource(model).limit == 128
    assert len(tetherlm.generate(model, "a" * 45, max_completion_length=5)) == 1


def test_a_kind_of_tokenizer_is_no_tokenizer_for_a_loaded_model():
    with pytest.raises(InputError, match="tokenizer is 'char', which is for a new model"):
        ModelSource(tiny_model(), "char")
