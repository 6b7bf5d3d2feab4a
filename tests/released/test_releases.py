"""What each release stored still opens, and its stopped runs end as they did there."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import tetherlm
from tests.released.write import RUNS, STOPPED_AT, TEXT, train
from tests.scenarios import assert_equal_to_rounding, record
from tetherlm.cli.main import main

EVERY_RUN = [(release, name) for release, runs in RUNS.items() for name in runs]


@pytest.fixture
def release():
    return "version-1"


@pytest.fixture(autouse=True)
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(release), tmp_path / "copy"))


@pytest.mark.parametrize(("release", "name"), EVERY_RUN)
def test_a_stopped_run_resumes(release, name):
    taken = []
    train(release, name, f"stopped/{name}", lambda metrics: taken.append(metrics["step"]))
    assert taken == list(range(STOPPED_AT + 1, 7))
    assert_equal_to_rounding(f"stopped/{name}", f"finished/{name}")
    best = [
        record(f"{state}/{name}")["result"].get("best", {}).get("step") for state in ("stopped", "finished")
    ]
    assert best[0] == best[1]


@pytest.mark.parametrize(("release", "name"), EVERY_RUN)
def test_a_finished_run_is_known_as_such_and_has_a_report(release, name):
    assert train(release, name, f"finished/{name}", pytest.fail).metrics["step"] == 6
    assert main(["report", f"finished/{name}"]) == 0
    assert len(tetherlm.generate(f"finished/{name}/model", "a", max_completion_length=2)) == 1


@pytest.mark.parametrize(("release", "name"), [run for run in EVERY_RUN if run[0] != "version-1"])
def test_a_stopped_run_generates(release, name):
    assert len(tetherlm.generate(f"stopped/{name}", "a", max_completion_length=2)) == 1


@pytest.mark.parametrize("release", ["version-2"])
def test_a_migrated_run_still_refuses_other_settings_and_another_model(release):
    with pytest.raises(tetherlm.TetherError, match="beta was 1"):
        tetherlm.train_grpo(output_dir="stopped/teacher", **RUNS[release]["teacher"] | {"beta": 0.5})
    config = Path("model/config.json")
    config.write_text(config.read_text().replace('"rope_theta": 10000.0', '"rope_theta": 5.0'))
    with pytest.raises(tetherlm.TetherError, match="the model's rope_parameters was"):
        train(release, "sft", "stopped/sft")


@pytest.mark.parametrize("release", ["version-2"])
def test_a_migrated_run_reads_its_rows_as_before_at_every_resume_and_refuses_other_rows():
    def stop(metrics):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train("version-2", "sft-rows", "stopped/sft-rows", stop)
    options = RUNS["version-2"]["sft-rows"] | {"max_steps": 6, "device": "cpu"}
    with pytest.raises(tetherlm.TetherError, match=r"(?s)content of examples changed.*--model"):
        tetherlm.train_sft(output_dir="stopped/sft-rows", **options | {"examples": options["examples"][::-1]})
    train("version-2", "sft-rows", "stopped/sft-rows")
    assert_equal_to_rounding("stopped/sft-rows", "finished/sft-rows")
    way_on = {"model": "stopped/sft-rows", "examples": options["examples"][:1], "max_steps": 1}
    tetherlm.train_sft(output_dir="new", **options | way_on)
    assert "old_rows" not in record("new")["identity"]


@pytest.mark.parametrize("release", ["version-2"])
def test_damage_to_what_users_may_edit_is_explained(release):
    [start] = Path("stopped/sft").glob("checkpoints/*/start.json")
    for text in ("{", "[]", "3", '{"model": 3}'):
        start.write_text(text)
        with pytest.raises(tetherlm.TetherError, match=r"start\.json is damaged"):
            tetherlm.generate("stopped/sft", "a")
    Path("finished/sft/run.json").write_text(json.dumps(record("finished/sft") | {"started": "soon"}))
    with pytest.raises(tetherlm.TetherError, match="`started` is no date"):
        train(release, "sft", "finished/sft")


def test_the_corpus_opens_whole():
    with tetherlm.open_corpus("corpus") as corpus:
        assert corpus.verify()
        [(contexts, labels)] = corpus.windows(len(corpus) - 1).in_order(1)
        assert (corpus.decode(contexts[0]), labels[0]) == (TEXT, corpus.end_id)
        assert AutoTokenizer.from_pretrained("finished/ngram/model").encode(TEXT) == corpus.encode(TEXT)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_checkpoint_of_version_1_is_a_model(name, tmp_path):
    settings = Path("stopped", name, "run.json")
    settings.write_text(
        json.dumps(
            record(settings.parent) | {"settings": record(settings.parent)["settings"] | {"model": "model"}}
        )
    )
    [checkpoint] = Path("stopped", name, "checkpoints").iterdir()
    merged = load_file(tetherlm.merge(checkpoint, tmp_path / "merged") / "model.safetensors")
    start, name = load_file("model/model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    assert merged.keys() == start.keys() and 0 < (merged[name] - start[name]).abs().max() < 0.5
