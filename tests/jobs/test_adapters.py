import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import tetherlm
from tests.tiny import stock_logps, tiny_model
from tests.tuning import PROMPTS, digit_share, logged, saved_weights, tune
from tetherlm.cli.main import main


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
