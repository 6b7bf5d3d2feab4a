import json
import shutil

import pytest

import tetherlm
from tests.scenarios import (
    SCENARIOS,
    STEPS,
    TEXT,
    StopError,
    assert_identical,
    assert_same_weights,
    record,
    steps_logged,
    stop_after,
    train,
)
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, logged, tune
from tetherlm.errors import InputError


def stopped(inputs, scenario, folder, step, **changes):
    with pytest.raises(StopError):
        train(inputs, scenario, folder, callback=stop_after(step), **changes)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if not name.endswith("agent")])
def test_stops_within_an_epoch_at_its_edge_and_at_the_end_change_nothing(
    inputs, unbroken, tmp_path, scenario
):
    for step in (1, 6 if scenario == "reuse" else 3, STEPS):
        stopped(inputs, scenario, tmp_path, step)
        assert (record(tmp_path)["status"], record(tmp_path)["checkpoint_step"]) == ("stopped", step)
    result = train(inputs, scenario, tmp_path, callback=pytest.fail)
    assert_identical(tmp_path, unbroken(scenario))
    assert (result.before["step"], result.after["step"], result.metrics["step"]) == (0, STEPS, STEPS)
    rows = logged(tmp_path)
    assert rows[5 if scenario == "reuse" else 2]["epoch"] == 1
    assert all(row["grad_norm"] > 0 for row in rows)
    if "target_kl" in SCENARIOS[scenario]:
        assert rows[-1]["beta"] != rows[0]["beta"] and rows[-1]["kl"] != 0


@pytest.mark.parametrize("scenario", ["lora", "ngram"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(inputs, unbroken, tmp_path, scenario):
    stopped(inputs, scenario, tmp_path, 5, save_steps=3)
    file = tmp_path / "checkpoints/step-00000005/state-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    taken = []
    train(inputs, scenario, tmp_path, callback=lambda metrics: taken.append(metrics["step"]))
    assert taken == [4, 5, 6, 7, 8]
    assert any("fails its checksum" in warning for warning in record(tmp_path)["warnings"])
    assert_identical(tmp_path, unbroken(scenario))


def test_grpo_refuses_changes_by_name_and_touches_nothing(inputs, unbroken, tmp_path):
    run = shutil.copytree(unbroken("grpo"), tmp_path / "run")
    before = files_of(run)
    for changes, message in [
        ({"beta": 0.1, "seed": 1}, r"(?s)seed was 0, and is now 1.*beta was 0.05, and is now 0.1"),
        ({"max_steps": 9}, "max_steps was 8"),
        ({"learning_rate": None}, "learning_rate was 0.001, and is now 1e-06"),
        ({"reward": digit_share, "allow_changed_reward": True}, "reward was"),
        ({"prompts": PROMPTS[::-1]}, "content of prompts changed"),
        ({"model": save_tiny(tmp_path / "other", seed=1, num_hidden_layers=1)}, "content of model changed"),
    ]:
        with pytest.raises(InputError, match=message):
            train(inputs, "grpo", run, **changes)
    assert files_of(run) == before


def test_pretrain_refuses_changes_by_name(inputs, unbroken, tmp_path):
    run = shutil.copytree(unbroken("ngram"), tmp_path / "run")
    (tmp_path / "other.txt").write_text(TEXT[::-1])
    for changes, message in [
        ({"batch_size": 44}, "batch_size was 45"),
        ({"max_steps": 9}, "max_steps was 8"),
        ({"corpus": tmp_path / "other.txt"}, "content of corpus changed"),
    ]:
        with pytest.raises(InputError, match=message):
            train(inputs, "ngram", run, **changes)


def test_a_change_in_a_long_list_is_refused(inputs, tmp_path):
    names = ["q_proj"] * 101
    stopped(inputs, "llama", tmp_path, 1, lora_r=2, lora_target_modules=names)
    with pytest.raises(InputError, match="lora_target_modules was"):
        train(inputs, "llama", tmp_path, lora_r=2, lora_target_modules=[*names, "v_proj"])


def test_a_checkpoint_that_lacks_a_trained_weight_is_refused(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.lm_head.requires_grad_(False)
    tune(model, tmp_path, tokenizer=tiny_tokenizer(), max_steps=1)
    with pytest.raises(InputError, match="load the starting model again"):
        tune(model, tmp_path, tokenizer=tiny_tokenizer(), max_steps=2)
    with pytest.raises(InputError, match=r"differ in the trained weight lm_head\.weight"):
        tune(tiny_model(num_hidden_layers=1), tmp_path, tokenizer=tiny_tokenizer(), max_steps=2)


@pytest.mark.parametrize("scenario", ["lora", "llama"])
def test_what_may_change_leaves_the_weights_alone(inputs, unbroken, tmp_path, scenario):
    stopped(inputs, scenario, tmp_path / "run", 2, max_steps=5, save_dtype="float16")
    moved, run = (
        shutil.copytree(inputs / "model", tmp_path / "moved"),
        (tmp_path / "run").rename(tmp_path / "new"),
    )
    changes = {"model": moved, "save_steps": 3, "eval_steps": 7, "memory": "8GiB", "report_to": "none"}
    if scenario == "lora":
        changes |= {
            "log_samples": 1,
            "reward_timeout": 50,
            "on_reward_error": "skip",
            "eval_prompts": PROMPTS[3:],
        }
    train(inputs, scenario, run, **changes)
    assert_same_weights(run, unbroken(scenario))
    assert [row["step"] for row in logged(run, "evals")] == [0, 7, 8]


@pytest.mark.parametrize("scenario", ["reuse", "llama"])
def test_a_finished_run_says_so_and_can_be_lengthened(inputs, unbroken, tmp_path, capsys, scenario):
    first = train(inputs, scenario, tmp_path, max_steps=3)
    before = files_of(tmp_path)
    assert train(inputs, scenario, tmp_path, max_steps=3) == first
    assert "has finished. To start it again, pass --overwrite" in capsys.readouterr().err
    with pytest.raises(InputError, match="has taken 3 steps, more than the 2"):
        train(inputs, scenario, tmp_path, max_steps=2)
    assert files_of(tmp_path) == before
    train(inputs, scenario, tmp_path)
    assert_identical(tmp_path, unbroken(scenario))
    train(inputs, scenario, tmp_path, max_steps=1, seed=1, overwrite=True)
    assert steps_logged(tmp_path) == [1]


def test_a_stopped_run_can_be_shortened_to_its_checkpoint_but_no_further(inputs, tmp_path):
    stopped(inputs, "lora", tmp_path, 2)
    # As after a kill between the checkpoint and run.json.
    (tmp_path / "run.json").write_text(json.dumps(record(tmp_path) | {"checkpoint_step": None}))
    with pytest.raises(InputError, match="has taken 2 steps"):
        train(inputs, "lora", tmp_path, max_steps=1)
    result = train(inputs, "lora", tmp_path, max_steps=2)
    assert result.after["step"] == 2 and result.model_dir.exists()


def test_a_run_from_before_a_setting_existed_has_its_default(inputs, unbroken, tmp_path):
    run = shutil.copytree(unbroken("ngram"), tmp_path / "run")
    stored = record(run)
    for name in ("max_grad_norm", "lr_scheduler_type", "stride"):
        del stored["identity"][name], stored["settings"][name]
    (run / "run.json").write_text(json.dumps(stored))
    assert train(inputs, "ngram", run).metrics["step"] == STEPS
    with pytest.raises(InputError, match=r"max_grad_norm was 1\.0, and is now 2\.0"):
        train(inputs, "ngram", run, max_grad_norm=2)


def test_no_password_reaches_the_folder_or_the_terminal(inputs, cluster, tmp_path, capsys):
    text, prompts = f"{cluster.url}#resume-text", f"{cluster.url}#resume-prompts"
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    tetherlm.ingest(inputs / "text.txt", text, tokenizer="char").close()
    tetherlm.ingest(tmp_path / "prompts.jsonl", prompts).close()
    train(inputs, "ngram", tmp_path / "a", corpus=text, max_steps=1)
    train(inputs, "lora", tmp_path / "b", prompts=prompts, eval_prompts=prompts, max_steps=1)
    assert record(tmp_path / "a")["settings"]["corpus"] == text.replace(f":{cluster.password}", "")
    assert not any(cluster.password.encode() in content for content in files_of(tmp_path).values())
    assert cluster.password not in "".join(capsys.readouterr())
