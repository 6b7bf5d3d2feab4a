import json
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

import tetherlm
from tests.models.comparing import routed
from tests.scenarios import assert_equal_to_rounding
from tests.tiny import save_tiny, tiny_model
from tests.tuning import logged, tune
from tetherlm import TetherError
from tetherlm.chat.text_codec import TextCodec
from tetherlm.distributed.world import World
from tetherlm.errors import InputError
from tetherlm.memory import gauges
from tetherlm.memory.plan import Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.io.source import ModelSource
from tetherlm.rollout import decoder
from tetherlm.rollout.engine import Engine
from tetherlm.trainer.scoring import Scorer

LOADED = 2**28


@pytest.fixture(scope="module")
def planner():
    model = routed(tiny_model())

    def plan(workload, budget, stored=None, loaded=LOADED):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gauges, "in_use", lambda device: loaded)
            masters = dict(model.module.named_parameters())
            return Planner(model, masters, workload, World(model.device), budget, stored)

    return plan


def least_named_in(message):
    return int(re.search(r"--memory (\d+)MiB", str(message))[1]) * 2**20


workloads = st.builds(
    Workload,
    st.integers(1, 64),
    st.integers(1, 32),
    st.integers(1, 3000),
    st.integers(1, 1000),
    st.just(0),
    st.booleans(),
    st.booleans(),
    st.integers(0, 2**26),
    st.integers(0, 2**26),
)


@given(workloads, st.floats(1, 3))
def test_the_least_that_a_refusal_names_works_and_every_plan_fits(planner, workload, generosity):
    with pytest.raises(InputError, match="--lora-r") as refusal:
        planner(workload, LOADED)
    budget = int(least_named_in(refusal.value) * generosity)
    memory = planner(workload, budget)
    assert memory.record()["estimate"] <= budget
    assert memory.plan.split_above >= workload.prompt_length + workload.completion_length - 1
    assert 1 <= memory.plan.rollout_rows <= workload.groups * workload.group_size


def test_a_stored_plan_is_kept_until_it_no_longer_fits(planner, caplog):
    workload = Workload(16, 8, 500, 500)
    tight, ample = planner(workload, LOADED + 2**28), planner(workload, 2**31)
    assert tight.plan != ample.plan
    assert planner(workload, 2**31, tight.record()).plan == tight.plan
    assert planner(workload, tight.budget, tight.record(), LOADED + 2**22).plan == tight.plan
    assert not caplog.records
    assert planner(workload, tight.budget, ample.record()).plan == tight.plan
    assert "does not fit now" in caplog.text


@pytest.mark.parametrize("phase", ["rollout", "update"])
def test_running_out_for_good_ends_with_an_error(planner, phase):
    def never_fits(plan):
        raise torch.OutOfMemoryError

    memory = planner(Workload(2, 2, 5, 5), 2**31)
    with pytest.raises(TetherError, match="smallest plan"):
        memory.within(phase, never_fits)
    assert memory.plan.rollout_rows == memory.plan.split_above == 1


def test_a_step_that_runs_out_is_retried_and_loses_nothing(tiny_folder, tmp_path, monkeypatch):
    tune(tiny_folder, tmp_path / "ample")
    new, share, rewarded = Engine.begin, Scorer.backward, []

    def few_slots(self, sampling, capacity, grow):
        if capacity.slots > 3:
            raise torch.OutOfMemoryError
        return new(self, sampling, capacity, grow)

    def fail_after_adding_a_gradient(*arguments):
        result = share(*arguments)
        if arguments[0]._plan.split_above > 16:
            raise torch.OutOfMemoryError
        return result

    def digit_share(completions):
        rewarded.extend(completions)
        return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]

    monkeypatch.setattr(Engine, "begin", few_slots)
    monkeypatch.setattr(Scorer, "backward", fail_after_adding_a_gradient)
    tune(tiny_folder, tmp_path / "tight", reward=digit_share)
    assert len(rewarded) == len(logged(tmp_path / "ample", "samples"))
    assert_equal_to_rounding(tmp_path / "tight", tmp_path / "ample")
    record = json.loads((tmp_path / "tight" / "run.json").read_text())
    assert record["plan"]["rollout_rows"] <= 3
    assert any("Memory ran out in the update" in warning for warning in record["warnings"])


def test_a_real_process_stays_under_the_least_budget(tmp_path):
    model = save_tiny(
        tmp_path / "model",
        hidden_size=128,
        intermediate_size=2048,
        num_hidden_layers=6,
        max_position_embeddings=512,
    )
    (tmp_path / "prompts.txt").write_text("".join(f"{index} " * 100 + "\n" for index in range(2)))
    command = [sys.executable, "-m", "tetherlm", "grpo", "--model", model, "--device", "cpu"]
    command += ["--prompts", "prompts.txt", "--reward", "length", "--output-dir", "run"]
    command += ["--max-completion-length", "60", "--memory"]
    refused = subprocess.run([*command, "100MiB"], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2
    least = least_named_in(refused.stderr)
    for steps in "12":  # The second is a resume.
        subprocess.run(
            [*command, f"{least // 2**20}MiB", "--max-steps", steps],
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert record["plan"]["checkpoint_above"] < 200 + 8 * 59
    assert least / 2 < record["peak_memory"] <= least


def test_greedy_evaluation_keeps_to_the_planned_cache(tiny_folder, tmp_path, monkeypatch):
    made, cache = [], decoder.Cache
    monkeypatch.setattr(decoder, "Cache", lambda *shape: made.append(shape[1:]) or cache(*shape))
    held_out = [{"prompt": f"{index:02d} " * 30} for index in range(24)]
    tune(tiny_folder, tmp_path, eval_prompts=held_out, prompts_per_step=2, num_generations=8, max_steps=1)
    tokens = max(prompts * prompt_length + slots * length for prompts, prompt_length, slots, length in made)
    bytes_per_token = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their size, float32
    assert (
        tokens * bytes_per_token
        <= json.loads((tmp_path / "run.json").read_text())["plan"]["parts"]["rollout"]
    )


def test_running_out_outside_a_step_is_explained(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tetherlm.trainer.loading.load_for_training", lambda *_: torch.empty(2**60, dtype=torch.int8)
    )
    with pytest.raises(TetherError, match="Memory ran out"):
        tune(tiny_folder, tmp_path)


@pytest.mark.parametrize(
    ("job", "options", "fix"),
    [
        ("pretrain", {"context": 20_000}, "--context"),
        ("pretrain", {"width": 10_000_000}, "--width"),
        ("pretrain", {"model": "transformer", "width": 2**14}, "--width"),
        ("grpo", {"lora_r": 10_000_000}, "--lora-r"),
        ("grpo", {"num_generations": 10**9}, "fewer or shorter"),
        ("generate", {"num_generations": 10**9}, "fewer or shorter"),
        ("large", {}, "--lora-r 16"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_weight_exists(
    job, options, fix, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(gauges, "in_use", lambda device: LOADED)
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("it was loaded"))
    (tmp_path / "text").write_text("abc" * 100_000)
    large = shutil.copytree(tiny_folder, tmp_path / "large")
    LlamaConfig(
        hidden_size=576, num_hidden_layers=30, num_attention_heads=9, intermediate_size=1536
    ).save_pretrained(large)
    jobs = {
        "pretrain": partial(tetherlm.pretrain, corpus=tmp_path / "text", output_dir=tmp_path / "run"),
        "grpo": partial(tune, tiny_folder, tmp_path / "run"),
        "generate": partial(tetherlm.generate, tiny_folder, "a"),
        "large": partial(tune, large, tmp_path / "run"),
    }
    with pytest.raises(InputError, match=f"--memory is 1 GiB, and this job needs about .*{fix}"):
        jobs[job](memory="1GiB", device="cpu", **options)


def test_a_huge_prompt_is_skipped_without_tokenizing_all_of_it(tiny_folder, tmp_path, monkeypatch):
    seen, encode = [], TextCodec.encode
    monkeypatch.setattr(
        TextCodec, "encode", lambda self, texts: seen.extend(map(len, texts)) or encode(self, texts)
    )
    tune(tiny_folder, tmp_path, prompts=["a", "b" * 8_000_000], on_long_prompt="skip", max_steps=1)
    assert {row["prompt"] for row in logged(tmp_path, "samples")} == {"a"}
    assert sum(seen) < 300_000


@pytest.mark.parametrize("phase", ["rollout", "update"])
def test_a_plan_that_was_shrunk_stays_so_when_it_is_made_again(planner, phase):
    memory = planner(Workload(8, 8, 50, 50), 2**31)
    first = memory.plan

    def fails_once(plan):
        if plan == first:
            raise torch.OutOfMemoryError

    memory.within(phase, fails_once)
    size = {"rollout": "rollout_rows", "update": "checkpoint_above"}[phase]
    shrunk = getattr(memory.plan, size)
    memory.cover(Workload(8, 8, 60, 50))
    assert memory.workload.prompt_length >= 60
    assert getattr(memory.plan, size) == shrunk < getattr(first, size)
