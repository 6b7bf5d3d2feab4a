from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import tetherlm
from tests.tiny import save_tiny, stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, logged, saved_weights, tune
from tetherlm.cli.main import main
from tetherlm.errors import InputError


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    return tune(tiny_folder, tmp_path_factory.mktemp("lora"), lora_r=2, learning_rate=1e-2).model_dir


def test_only_the_adapter_is_saved_and_stock_peft_loads_it(adapter):
    assert all("lora_" in name for name in saved_weights(adapter.parent))
    tuned = AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert not torch.allclose(
        stock_logps(tuned, [5, 6], [7, 8]), stock_logps(tiny_model(), [5, 6], [7, 8]), atol=1e-2
    )


def test_a_trained_adapter_stays_in_the_reference(adapter, tmp_path):
    tune(adapter, tmp_path, learning_rate=1e-2)
    assert logged(tmp_path)[0]["kl"] == 0
    start, last = AutoPeftModelForCausalLM.from_pretrained(adapter), logged(tmp_path, "samples")[-1]
    expected = stock_logps(start, last["prompt_ids"], last["completion_ids"]).sum().item()
    assert last["ref_logprob"] == pytest.approx(expected, abs=1e-4)
    assert last["logprob"] != pytest.approx(expected, abs=1e-3)


def test_another_rank_is_refused(adapter, tmp_path):
    with pytest.raises(tetherlm.TetherError, match="tetherlm merge"):
        tune(adapter, tmp_path, lora_r=4)


def test_merging_keeps_the_model(adapter, tmp_path, capsys):
    merged = tmp_path / "merged"
    assert main(["merge", "--model", str(adapter), "--output-dir", str(merged)]) == 0
    assert AutoTokenizer.from_pretrained(merged).eos_token == "<end>"
    models = AutoModelForCausalLM.from_pretrained(merged), AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(*(stock_logps(model, [5, 6], [7, 8]) for model in models), atol=1e-4, rtol=0)
    options = {"max_completion_length": 8, "num_generations": 3, "device": "cpu"}
    assert tetherlm.generate(adapter, "1+", **options) == tetherlm.generate(merged, "1+", **options)
    assert (
        tetherlm.evaluate(model=adapter, reference=merged, prompts=PROMPTS, reward=digit_share, **options)[
            "kl"
        ]
        < 1e-4
    )

    assert main(["merge", "--model", str(adapter), "--output-dir", str(merged)]) == 2
    assert main(["merge", "--model", str(merged), "--output-dir", str(tmp_path / "again")]) == 2
    assert "not an adapter" in capsys.readouterr().err


def test_a_base_that_moved_or_changed_is_named_and_can_be_pointed_at(tmp_path):
    base = Path(save_tiny(tmp_path / "base"))
    adapter = tune(base, tmp_path / "run", lora_r=2, max_steps=1).model_dir
    expected = tetherlm.generate(adapter, "a", max_completion_length=5)
    base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"no such folder\. Set base_model_name_or_path in"):
        tetherlm.generate(adapter, "a")
    save_tiny(base, seed=1)
    for model in (adapter, next((tmp_path / "run" / "checkpoints").iterdir())):
        with pytest.raises(InputError, match=r"are not those that|has changed since"):
            tetherlm.generate(model, "a")
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace(str(base), str(tmp_path / "moved")))
    assert tetherlm.generate(adapter, "a", max_completion_length=5) == expected


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_survive_an_adapter(tied, tmp_path):
    module, tokenizer = (
        AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", tie_word_embeddings=tied)),
        tiny_tokenizer(),
    )
    tokenizer.add_tokens(["<new>"])
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    ids = [len(tokenizer) - 1] * 2
    first = tune(module, tmp_path / "first", tokenizer=tokenizer, lora_r=2, max_steps=1).model_dir
    expected = stock_logps(module, ids, ids)
    second = tune(first, tmp_path / "second", prompts=["<new>"], learning_rate=0, max_steps=1).model_dir
    for adapter in (first, second):
        torch.testing.assert_close(
            stock_logps(AutoPeftModelForCausalLM.from_pretrained(adapter), ids, ids), expected
        )
