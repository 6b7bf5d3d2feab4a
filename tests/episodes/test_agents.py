"""Whole runs of agents that have their own loop."""

import asyncio
import sys
import threading
import time
from contextlib import suppress
from itertools import compress, product
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from openai import AsyncOpenAI, OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

import tetherlm
from tests import enumerable, scenarios
from tests.enumerable import END, A, B, C
from tests.episodes.own_agents import ask, branching, result_length
from tests.episodes.test_optimum import TEMPLATE
from tests.tiny import stock_logps
from tests.tuning import logged
from tetherlm.errors import InputError, Interrupted, RewardError
from tetherlm.memory.plan import Plan
from tetherlm.memory.planner import Planner
from tetherlm.rollout.layouts import Prefill

STEPS = 3


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    inputs = scenarios.make_inputs(tmp_path_factory.mktemp("inputs"))

    def run(folder, **options):
        return scenarios.train(inputs, "own-agent", folder, **{"max_steps": 1, "agent": branching} | options)

    run.model = inputs / "agent-model"
    return run


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), max_steps=STEPS)
    return folder


def test_an_agent_that_drops_its_history_ends_at_the_optimum(tmp_path):
    def agent(base_url, api_key):
        first = ask(base_url, api_key, "c", max_tokens=1)
        return first + "," + ask(base_url, api_key, "a" if first == "a" else "b", max_tokens=1)

    def reward(agent_result):
        return [1.0 if text == "a,b" else 0.6 * (text[0] != "a" and text[-1] == "c") for text in agent_result]

    @torch.no_grad()
    def log_probabilities(model):
        logps = model(torch.tensor([[END], [A], [B], [C]])).logits[:, 0].log_softmax(1)
        return torch.stack(
            [logps[C, first] + logps[A if first == A else B, last] for first, last in outcomes]
        )

    outcomes, letters, beta = list(product(range(4), repeat=2)), ["", "a", "b", "c"], 0.25
    rewards = torch.tensor(reward([f"{letters[first]},{letters[last]}" for first, last in outcomes]))
    start = log_probabilities(enumerable.model())
    optimum = (start + rewards / beta).softmax(0)
    assert (start.exp() - optimum).abs().sum() / 2 > 0.4

    tokenizer = AutoTokenizer.from_pretrained(enumerable.save_reference(tmp_path / "reference"))
    tokenizer.chat_template = TEMPLATE
    sizes = {"prompts_per_step": 1, "num_generations": 16, "max_steps": 45, "learning_rate": 1e-2}
    result = tetherlm.train_grpo(
        model=tmp_path / "reference",
        tokenizer=tokenizer,
        prompts=["c"],
        agent=agent,
        reward=reward,
        output_dir=tmp_path / "run",
        **enumerable.SETTINGS | sizes,
    )
    trained = log_probabilities(AutoModelForCausalLM.from_pretrained(result.model_dir))
    distance = (trained.exp() - optimum).abs().sum().item() / 2
    print(f"Distance from the optimum: {distance:.3f}")
    assert distance < 0.05
    assert all(row["forked_share"] == 1 and row["segments"] == 2 for row in logged(tmp_path / "run"))


@torch.no_grad()
def test_logprobs_are_the_stock_forwards_in_each_tokens_own_segment(train, unbroken):
    model, samples = AutoModelForCausalLM.from_pretrained(train.model), logged(unbroken, "samples")
    for sample in samples:
        expected = sum(
            sum(
                compress(stock_logps(model, one["prompt_ids"], one["completion_ids"]), one["completion_mask"])
            )
            for one in sample["segments"]
        )
        assert sample["ref_logprob"] == pytest.approx(expected.item(), abs=1e-4)
        assert sum(message["role"] == "assistant" for message in sample["messages"]) == 4
    assert {len(sample["segments"]) for sample in samples} == {3, 4}
    assert all(row["sampler_gap"] < 1e-5 for row in logged(unbroken))


def test_a_run_resumes_bit_for_bit_whatever_the_order_of_its_requests(train, unbroken, tmp_path):
    with pytest.raises(scenarios.StopError):
        train(tmp_path, max_steps=STEPS, save_steps=1, callback=scenarios.stop_after(2))
    with pytest.raises(InputError, match="agent"):
        train(tmp_path, max_steps=STEPS, agent=lambda base_url, api_key: "")
    train(tmp_path, max_steps=STEPS)
    scenarios.assert_same_weights(tmp_path, unbroken)


@pytest.mark.parametrize("options", [{}, {"max_concurrent_episodes": 2, "max_staleness": 1, "max_steps": 2}])
def test_one_slot_for_all_agents_changes_no_token(train, unbroken, tmp_path, options):
    with mock.patch.object(Planner, "_choose", return_value=Plan(1, 1, 1, 1, 1)):
        train(tmp_path, **options)
    for name in ("reward", "completion_length", "grad_norm"):
        assert logged(tmp_path)[0][name] == pytest.approx(logged(unbroken)[0][name], rel=1e-4)


def test_a_continued_conversation_does_not_compute_its_start_again(train, tmp_path):
    def agent(base_url, api_key):
        turns = ["a" * 33]
        for _ in range(2):
            turns += [ask(base_url, api_key, *turns), "b"]

    with mock.patch("tetherlm.rollout.decoder.Prefill", wraps=Prefill) as prefill:
        train(tmp_path, agent=agent, reward="length", prompts=["a"], max_completion_length=60)
    assert logged(tmp_path)[0]["turns"] == 2 and logged(tmp_path)[0]["forked_share"] == 0
    assert prefill.call_count == 1


def test_evaluation_with_the_async_client_and_a_key_that_dies_with_its_episode(train):
    connections = []

    async def agent(prompt, answer, base_url, api_key, model):
        connections.append((base_url, api_key))
        async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            messages = [{"role": "user", "content": prompt}]
            chunks = await client.chat.completions.create(model=model, messages=messages, stream=True)
            return answer + "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    def reward(agent_result, completions):
        with pytest.raises(ValueError, match="episode has ended"):
            ask(*connections[-1], "hi")
        return [
            text == "7" + turns[-1]["content"] for text, turns in zip(agent_result, completions, strict=True)
        ]

    options = {"prompts": [{"prompt": "a", "answer": "7"}], "num_generations": 2, "max_completion_length": 8}
    result = tetherlm.evaluate(model=train.model, agent=agent, reward=reward, **options)
    assert [result["sampled"][name] for name in ("reward", "segments", "forked_share")] == [1, 1, 0]
    assert len({key for _, key in connections}) == 3 and connections[0][0].startswith("http://127.0.0.1:")


def test_a_rows_own_seed_reaches_the_agent(train):
    def agent(base_url, api_key, seed):
        ask(base_url, api_key, "a", max_tokens=1)
        return seed

    options = {"prompts": [{"prompt": "a", "seed": 41}], "max_completion_length": 4, "num_generations": 2}
    result = tetherlm.evaluate(
        model=train.model, agent=agent, reward=lambda agent_result: agent_result, **options
    )
    assert result["sampled"]["reward"] == 41


def test_an_agent_that_runs_out_of_tokens_is_cut_off_and_has_not_failed(train, tmp_path):
    def tireless(base_url, api_key):
        while True:
            ask(base_url, api_key, "a")

    train(tmp_path, agent=tireless, reward="finished", max_completion_length=7)
    assert [logged(tmp_path)[0][name] for name in ("completion_length", "truncated_share", "reward")] == [
        7,
        1,
        0,
    ]


def raising(base_url, api_key):
    raise KeyError(f"with {api_key}")


async def hanging(base_url, api_key):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"agent": raising},
            RewardError,
            r"'python:raising' raised KeyError: 'with \*\*\*' \(.*test_agents.py",
        ),
        ({"agent": hanging, "agent_timeout": 0.05}, RewardError, "'python:hanging' timed out after 0.05 s"),
        ({"agent": lambda base_url, api_key: 1}, RewardError, "never got a reply from the model"),
        ({"agent": lambda base_url, api_key, level: 1}, InputError, "needs the argument 'level'"),
        ({"agent": lambda prompt: 1}, InputError, "base_url and api_key"),
        ({"tools": [raising]}, InputError, "agent cannot be used with tools"),
        ({"agent": None, "agent_command": "no-such-program x"}, InputError, "no program"),
        (
            {"agent": None, "agent_command": "sh -c 'echo no $OPENAI_API_KEY >&2; exit 3'"},
            RewardError,
            r"status 3 and the error 'no \*\*\*'",
        ),
    ],
)
def test_a_faulty_agent_is_named(train, tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        train(tmp_path, **options)


def test_failed_episodes_can_be_left_unscored(train, tmp_path):
    once = threading.Lock()

    def flaky(prompt, base_url, api_key):
        reply = prompt != "b" and ask(base_url, api_key, prompt, max_tokens=4)
        if prompt == "b" or once.acquire(blocking=False):
            raise OSError(api_key)
        return reply

    train(tmp_path, agent=flaky, prompts=["a", "b"], on_reward_error="skip")
    samples = logged(tmp_path, "samples")
    assert sorted((one["prompt"], one["reward"] is None) for one in samples) == [("a", False), ("a", True)]
    assert not [
        path for path in tmp_path.rglob("*.*") if b"sk-" in path.read_bytes() and "json" in path.suffix
    ]


PROGRAM = """
import json, os, subprocess, sys, time
sys.path.append({folder!r})
from own_agents import ask

row = json.load(sys.stdin)
print(row["answer"], ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], row["prompt"]), end="")
print(subprocess.Popen(["sleep", "600"]).pid, file=open({children!r}, "a"), flush=True)
time.sleep({seconds})
"""


def test_a_command_gets_its_row_and_its_process_group_is_ended(train, tmp_path):
    script, children, results = tmp_path / "agent.py", tmp_path / "children", []

    def reward(agent_result):
        results.extend(agent_result)
        return result_length(agent_result)

    def run(seconds, **options):
        script.write_text(
            PROGRAM.format(folder=str(Path(__file__).parent), children=str(children), seconds=seconds)
        )
        command = [sys.executable, "-S", str(script)]
        train(
            tmp_path / "run", agent=None, agent_command=command, reward=reward, prompts_per_step=1, **options
        )

    run(0)
    assert results == ["1 " + sample["completion"] for sample in logged(tmp_path / "run", "samples")]
    with pytest.raises(InputError, match="agent"):
        run(600, max_steps=2)
    with pytest.raises(RewardError, match="timed out"):
        run(600, overwrite=True, agent_timeout=0.7)
    for pid in map(int, children.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)


def test_sigterm_ends_an_evaluations_commands(train, tmp_path):
    command = ["sh", "-c", f"echo $$ > {tmp_path / 'pid'}; kill -TERM $PPID; exec sleep 600"]
    with pytest.raises(Interrupted):
        tetherlm.evaluate(
            model=train.model,
            prompts=["a"],
            reward="length",
            agent_command=command,
            temperature=0,
            max_completion_length=4,
        )
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_dry_run_tries_the_agent(train, tmp_path, capsys):
    def agent(prompt, base_url, api_key, model):
        messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": prompt}]
        with OpenAI(base_url=base_url, api_key=api_key) as client:
            return client.chat.completions.create(model=model, messages=messages).choices[0].message.content

    train(tmp_path / "run", agent=agent, dry_run=True)
    assert ":be brief<end>:1+1?" in capsys.readouterr().out
