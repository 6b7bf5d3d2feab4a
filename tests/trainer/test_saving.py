"""`Trainer.save`, `Trainer.load` and `Trainer.save_model`."""

import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import tetherlm
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.trainer.stock import ADAM, GROUPS, coupled, stock_logprobs
from tetherlm import TetherError, Trainer


def partly_frozen():
    model = tiny_model()
    model.model.layers[0].requires_grad_(False)
    return model


def with_adapter():
    return get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))


STARTS = {
    "a folder": lambda folder: (folder, {}),
    "LoRA in bfloat16": lambda folder: (folder, {"lora_r": 2, "dtype": "bfloat16"}),
    "loaded": lambda _: (partly_frozen(), {}),
    "loaded, with LoRA": lambda _: (tiny_model(), {"lora_r": 2}),
    "a loaded adapter": lambda _: (with_adapter(), {}),
    "a loaded reference": lambda _: (tiny_model(), {"reference": tiny_model(seed=1), "dtype": "bfloat16"}),
}


def add_gradient(trainer):
    groups = trainer.sample(["a", "1+1"], num_generations=3, max_completion_length=4)
    reference = trainer.logprobs(groups, reference=True)
    return groups, trainer.forward_backward(
        groups, lambda index, each: coupled(0, each) * reference[index][0].sum()
    )


def go_on(trainer):
    found = [(add_gradient(trainer), trainer.optim_step(0.01)) for _ in range(2)]
    return found, {name: weight.tolist() for name, weight in trainer.optimizer.masters.items()}


@pytest.mark.parametrize(("start", "mid_step"), [*((start, False) for start in STARTS), ("a folder", True)])
def test_a_loaded_trainer_goes_on_bit_for_bit(tiny_folder, tmp_path, start, mid_step):
    model, options = STARTS[start](tiny_folder)
    with Trainer(model, tokenizer=tiny_tokenizer(), seed=3, **ADAM | options) as trainer:
        go_on(trainer)
        if mid_step:
            add_gradient(trainer)
        trainer.save(tmp_path / "saved")
        expected = go_on(trainer)
    with Trainer.load(tmp_path / "saved") as loaded:
        loaded.save(tmp_path / "saved")
    with Trainer.load(shutil.move(tmp_path / "saved", tmp_path / "moved"), memory="8GiB") as loaded:
        assert go_on(loaded) == expected


def test_an_adapter_is_saved_for_stock_peft_and_a_save_serves_as_a_model(tiny_folder, tmp_path):
    with Trainer(tiny_folder, lora_r=2, **ADAM) as trainer:
        go_on(trainer)
        trainer.save_model(tmp_path / "adapter")
        trainer.save(tmp_path / "saved")
        [expected] = trainer.logprobs(GROUPS[:1])
    stock = PeftModel.from_pretrained(tiny_model(), tmp_path / "adapter")
    torch.testing.assert_close(stock_logprobs(stock, GROUPS[0]), expected, rtol=0, atol=1e-4)
    texts = [
        tetherlm.generate(tmp_path / name, "a", max_completion_length=9) for name in ("adapter", "saved")
    ]
    assert texts[0] == texts[1]


def test_saving_loses_nothing_of_the_users(tmp_path):
    start, other = save_tiny(tmp_path / "start"), tmp_path / "other"
    other.mkdir()
    for name in ("thesis.txt", "config.json", "checkpoint.json"):
        (other / name).write_text("mine")
    with Trainer(start, **ADAM) as trainer:
        for save in (trainer.save, trainer.save_model):
            for folder in (start, other, other / "thesis.txt"):
                with pytest.raises(TetherError, match="Choose another"):
                    save(folder)
            save(folder := tmp_path / save.__name__)
            (folder / "notes.txt").write_text("mine")
            save(folder)
            assert (folder / "notes.txt").read_text() == (other / "thesis.txt").read_text() == "mine"
    with Trainer(start, lora_r=2, **ADAM) as trainer, pytest.raises(TetherError, match="than an adapter"):
        trainer.save_model(tmp_path / "save_model")


def test_loading_refuses_what_would_not_go_on_as_it_was(tmp_path):
    start, saved = save_tiny(tmp_path / "start"), tmp_path / "saved"
    with Trainer(start, **ADAM) as trainer:
        trainer.save(saved)
    copy = shutil.copytree(start, tmp_path / "copy")
    save_tiny(start, seed=1)
    for folder, options, message in [
        (start, {}, "holds no saved trainer"),
        (saved, {"seed": 1}, "seed cannot change"),
        (saved, {}, "the content of model changed"),
    ]:
        with pytest.raises(TetherError, match=message):
            Trainer.load(folder, **options)
    Trainer.load(saved, model=copy).close()
    (saved / "state-00001.safetensors").write_bytes(b"")
    with pytest.raises(TetherError, match="damaged"):
        Trainer.load(saved, model=copy)
