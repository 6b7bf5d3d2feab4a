"""LoRA on a base model, whose row for the template's end token is like those of the unused tokens."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import tetherlm
from tests.tiny import byte_tokenizer, stock_logps, tiny_model
from tests.tuning import logged
from tetherlm.cli.main import main

TOKENIZER = byte_tokenizer("smollm2", end="<|endoftext|>")
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
MESSAGES = [
    {"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user", "assistant")
]
IDS = TOKENIZER.apply_chat_template(MESSAGES)["input_ids"][:-1]


def save_base(folder, eos=TOKENIZER.eos_token_id, **config):
    model = tiny_model(vocab_size=300, eos_token_id=eos, num_hidden_layers=1, **config)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[256:] = table.weight.data[299].clone()
    model.save_pretrained(folder / "base")
    TOKENIZER.save_pretrained(folder / "base")
    return str(folder / "base")


def train(base, folder, **options):
    rows = [{"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}]
    settings = {
        "lora_r": 4,
        "max_steps": 15,
        "learning_rate": 0.03,
        "lr_scheduler_type": "constant",
    } | options
    return tetherlm.train_sft(model=base, examples=rows, eval_examples=rows, output_dir=folder, **settings)


def reply_logps(model):
    return stock_logps(model, IDS[:-2], IDS[-2:]).detach()


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_end_token_is_learned_saved_merged_and_sampled(tmp_path, is_tied):
    base = save_base(tmp_path, tie_word_embeddings=is_tied)
    result = train(base, tmp_path / "run")
    expected = reply_logps(
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), result.model_dir)
    )
    assert expected[-1].exp() > 0.5  # 44 equal rows would allow no more than 1/44.
    assert result.after["held_out_loss"] == pytest.approx(-expected.mean().item(), abs=1e-4)
    [checkpoint] = (tmp_path / "run" / "checkpoints").iterdir()
    for number, source in enumerate((result.model_dir, checkpoint)):
        assert (
            main(
                [
                    "merge",
                    "--model",
                    str(source),
                    "--output-dir",
                    str(tmp_path / str(number)),
                    "--save-dtype",
                    "float32",
                ]
            )
            == 0
        )
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / str(number))
        torch.testing.assert_close(reply_logps(merged), expected, atol=1e-4, rtol=0)
    with tetherlm.Trainer(result.model_dir) as trainer:
        [[episode]] = trainer.sample([MESSAGES[:-1]], max_completion_length=4)
        assert trainer.model.route.fast
    sampled = stock_logps(merged, episode.prompt_ids, episode.completion_ids)
    assert episode.logprobs == pytest.approx(sampled.tolist(), abs=1e-4)


def test_such_a_run_resumes_and_a_model_that_lists_the_token_keeps_its_rows(tmp_path):
    base = save_base(tmp_path)
    train(base, tmp_path / "whole", max_steps=3)
    for steps in (2, 3):
        train(base, tmp_path / "parts", max_steps=steps)
    assert logged(tmp_path / "parts")[-1]["loss"] == logged(tmp_path / "whole")[-1]["loss"]
    result = train(save_base(tmp_path / "chat", eos=END), tmp_path / "plain", max_steps=1)
    assert not json.loads((result.model_dir / "adapter_config.json").read_text())["trainable_token_indices"]


def test_a_run_that_began_without_those_rows_goes_on_without_them(tmp_path, monkeypatch):
    base = save_base(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("tetherlm.jobs.sft.setup._untrained_end_tokens", lambda *_: [])
        train(base, tmp_path / "run", max_steps=1)
    result = train(base, tmp_path / "run", max_steps=2)
    assert not json.loads((result.model_dir / "adapter_config.json").read_text())["trainable_token_indices"]
