import json
import re

import pytest
from huggingface_hub import ModelCard

import tetherlm
from tests.scenarios import train
from tests.tuning import PROMPTS
from tetherlm.report.formatting import number
from tetherlm.report.model_card import SavedModel, model_card, training_sections


def loaded_as_its_card_says(folder, base, monkeypatch):
    card, names = (folder / "README.md").read_text(), {}
    monkeypatch.chdir(folder)
    exec(re.search("```python\n(.*?)```", card, re.S)[1].replace("BASE_MODEL_FOLDER", str(base)), names)
    return names["model"]


@pytest.mark.parametrize("scenario", ["grpo", "lora", "sft", "dpo", "distill", "ngram"])
def test_every_job_fills_in_a_card_whose_code_loads_the_model(scenario, inputs, unbroken, monkeypatch):
    run = unbroken(scenario)
    record = json.loads((run / "run.json").read_text())
    for name, result in [("model", "after"), ("best", "best")]:
        card, row = ModelCard.load(run / name / "README.md"), record["result"][result]
        assert card.data.library_name == ("peft" if scenario == "lora" else "transformers")
        assert card.data.base_model is None and str(inputs.parent) not in card.content
        assert (
            f" of `tetherlm {record['kind']}`" in card.text and "| `learning_rate` | `0.001` |" in card.text
        )
        assert f"| {number(row.get('held_out_loss', row.get('kl')))} |" in card.text
        assert "More Information Needed" not in card.text
    model = loaded_as_its_card_says(run / "model", inputs / "model", monkeypatch)
    assert hasattr(model, "peft_config") == (scenario == "lora")


def test_a_merged_model_keeps_the_training_and_results_of_its_adapter(
    inputs, unbroken, tmp_path, monkeypatch
):
    merged = tetherlm.merge(unbroken("lora"), tmp_path / "merged")
    text = (merged / "README.md").read_text()
    assert "`tetherlm merge`" in text and "| `lora_r` | `2` |" in text and "## Results" in text
    assert not hasattr(loaded_as_its_card_says(merged, None, monkeypatch), "peft_config")


def test_a_merged_checkpoint_says_how_far_its_run_had_come(unbroken, tmp_path):
    merged = tetherlm.merge(max((unbroken("sft") / "checkpoints").iterdir()), tmp_path)
    assert "It took 8 steps of `tetherlm sft`" in (merged / "README.md").read_text()


def test_a_card_follows_the_model_until_the_user_edits_it(tiny_folder, tmp_path):
    card = tmp_path / "README.md"
    with tetherlm.Trainer(tiny_folder, lora_r=2, device="cpu") as trainer:
        trainer.save_model(tmp_path)
        trainer.forward_backward([[tetherlm.Episode([4], [5])]], lambda _, logprobs: logprobs[0].sum())
        trainer.optim_step(1e-3)
        trainer.save_model(tmp_path)
        assert "It took 1 step of `tetherlm.Trainer`" in card.read_text()
        card.write_text(edited := card.read_text().replace("# Model card", "# Mine"))
        trainer.save_model(tmp_path)
    assert card.read_text() == edited


def test_a_card_holds_no_folder_row_prompt_or_address(inputs, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    (tmp_path / "mine.py").write_text("def flat(completions):\n    return [1] * len(completions)")
    options = {"prompts": tmp_path / "rows.jsonl", "reward": [f"{tmp_path}/mine.py:flat", "regex:hidden"]}
    options |= {"reference": inputs / "teacher", "prompt_template": "hidden {prompt}", "max_steps": 1}
    text = (train(inputs, "grpo", tmp_path / "run", **options).model_dir / "README.md").read_text()
    assert "`rows.jsonl`" in text and "`mine.py:flat`, `regex`" in text and "`teacher/`" in text
    assert "hidden" not in text and str(tmp_path.parent) not in text

    settings = {
        "prompts": ["hidden text", "a/b"],
        "corpus": "postgresql://me@hidden/db#books",
        "teacher": "/home/hidden/model",
        "agent_command": "/hidden/agent --flag",
        "reward": ["classifier:/hidden/judge:GOOD"],
    }
    assert "hidden" not in training_sections("tetherlm grpo", 1, settings)


def test_a_base_on_the_hub_is_named_for_the_hub():
    card = ModelCard(model_card(SavedModel("some-org/base-1.5B", "AutoModelForCausalLM", True, False), ""))
    assert card.data.base_model == "some-org/base-1.5B"
    assert 'from_pretrained("some-org/base-1.5B")' in card.text
