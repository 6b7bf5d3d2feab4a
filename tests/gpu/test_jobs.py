"""Every job with device="cuda", on the stand-in. A new job or option joins a table here with one line."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import openai
import pytest

import tetherlm
from tests import scenarios
from tests.gpu.simulated import WHOLE_PATH, simulated_gpu
from tests.rewards.test_classifier import save_classifier
from tests.rollout.vllm_stand_in import StandIn
from tests.tiny import HYBRID, save_tiny
from tests.tuning import PROMPTS, logged
from tetherlm.jobs.serve import serve
from tetherlm.settings import ServeSettings

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 1}
# It does not list its template's end token.
BASE_MODEL = {"chat": True, "eos_token_id": 0, "num_hidden_layers": 1}
# An update waits for its results, for the gradient's norm, and for the end of the optimizer's step.
MOST_WAITS = 3


class Training(NamedTuple):
    """`train(inputs, output_dir=..., **options)` runs the job."""

    train: object
    path: str = WHOLE_PATH
    dtype: str = "float32"
    most_waits: int = MOST_WAITS


def scenario(name, family=None, shape=None, **changes):
    def train(inputs, output_dir, **options):
        model = {"model": save_tiny(output_dir.with_name("start"), family, **shape or {})} if family else {}
        scenarios.train(inputs, name, output_dir, **model | changes | options)

    return train


def with_vllm(inputs, output_dir, **options):
    with StandIn(inputs / "model") as server:
        grpo(vllm_server_base_url=server.url, prompts_per_step=1)(inputs, output_dir, **options)


grpo = partial(scenario, "grpo", eval_prompts=None, eval_steps=None)
TRAINING = {
    "grpo with evaluation": Training(scenario("grpo")),
    "grpo in bfloat16, reusing rollouts": Training(scenario("reuse"), dtype="bfloat16"),
    "grpo with the KL in the loss": Training(grpo("qwen2", {"num_hidden_layers": 1}, kl="k3-loss")),
    "an agent under LoRA": Training(scenario("agent", eval_prompts=None, eval_steps=None, num_iterations=1)),
    "an agent with its own loop": Training(scenario("own-agent")),
    "isolated tools": Training(
        scenario("agent", eval_prompts=None, eval_steps=None, num_iterations=1, isolate_tools=True)
    ),
    # It also waits for the scores that give the sampler's gap.
    "old samples, clipped": Training(grpo(max_staleness=1, beta=0, target_kl=None), most_waits=4),
    "a few episodes at a time": Training(
        scenario(
            "agent",
            eval_prompts=None,
            eval_steps=None,
            max_concurrent_episodes=3,
            reward_concurrency=2,
            num_iterations=1,
        )
    ),
    "recurrent layers": Training(grpo("qwen3_5_text", HYBRID, num_generations=2, prompts_per_step=1)),
    "experts": Training(grpo("qwen3_moe", EXPERTS), dtype="bfloat16"),
    "the plain path": Training(grpo("bloom", {"num_hidden_layers": 1}), "plain"),
    "sampling from vLLM": Training(with_vllm),
    "sft": Training(scenario("sft")),
    "sft of an end token's rows": Training(scenario("sft", "llama", BASE_MODEL, lora_r=2)),
    # These two also wait for the figures of each pair or completion.
    "dpo": Training(scenario("dpo"), most_waits=4),
    "distill": Training(scenario("distill"), most_waits=4),
    "distill under LoRA": Training(scenario("distill", lora_r=2), dtype="bfloat16", most_waits=4),
    "pretraining a transformer": Training(scenario("llama"), dtype="bfloat16"),
    "pretraining an n-gram model": Training(scenario("ngram"), "plain"),
}


def outside_rollouts(waits):
    rollouts = "rollout/", "trainer/weight_sync"
    return [lines[0] for lines in waits if not any(line.startswith(rollouts) for line in lines)]


@pytest.mark.parametrize("case", TRAINING.values(), ids=TRAINING)
def test_training_equals_the_cpus_and_an_update_waits_only_after_its_backward(case, inputs, tmp_path):
    train, ends = partial(case.train, inputs, max_steps=3, dtype=case.dtype), []
    with simulated_gpu() as gpu:
        device = gpu.device
        train(
            output_dir=tmp_path / "cuda",
            device="cuda",
            callback=lambda _: ends.append((len(device.waits), device.waits_before_backward)),
        )
    record = scenarios.record(tmp_path / "cuda")
    assert record["path"].startswith(case.path), record["warnings"]
    assert not [warning for warning in record["warnings"] if "Running without" in warning]
    assert not gpu.hub_kernels

    (start, _), (end, last_backward) = ends[:2]
    assert last_backward >= start
    # The plain path runs the model's own attention, which reads its mask.
    assert case.path == "plain" or outside_rollouts(device.waits[start:last_backward]) == []
    assert len(waits := outside_rollouts(device.waits[last_backward:end])) <= case.most_waits, waits

    if case.dtype == "float32":
        train(output_dir=tmp_path / "cpu", device="cpu")
        scenarios.assert_equal_to_rounding(tmp_path / "cuda", tmp_path / "cpu")
    else:  # Rounding may turn a token, so no other run need agree.
        assert all(
            row["grad_norm"] > 0 and row.get("sampler_gap", 0) < 0.1 for row in logged(tmp_path / "cuda")
        )


def test_a_stopped_run_resumes(gpu, inputs, tmp_path):
    train = partial(scenario("sft"), inputs, device="cuda", max_steps=2, save_steps=1)
    with pytest.raises(scenarios.StopError):
        train(output_dir=tmp_path / "stopped", callback=scenarios.stop_after(1))
    for name in ("stopped", "unbroken"):
        train(output_dir=tmp_path / name)
    scenarios.assert_same_weights(tmp_path / "stopped", tmp_path / "unbroken")


def own_loop(model, **options):
    def step(trainer):
        groups = trainer.sample(["abc", "1+1?"], num_generations=2, max_completion_length=4)
        reference = trainer.logprobs(groups, reference=True)

        def loss(index, logprobs):
            return (logprobs[0] - reference[index][0]).sum() - logprobs[1].sum() / 2

        for _ in range(2):
            trainer.forward_backward(groups, loss)
        return [trainer.decode(group[0]) for group in groups], trainer.optim_step(1e-3)

    with tempfile.TemporaryDirectory() as folder:
        with tetherlm.Trainer(model, **options) as trainer:
            first = step(trainer)
            trainer.save(folder)
        with tetherlm.Trainer.load(folder) as trainer:
            return [*first, *step(trainer)]


def generate(model, **options):
    return tetherlm.generate(model, "abc", top_k=3, top_p=0.9, max_completion_length=4, **options)


def evaluate(model, **options):
    other = save_tiny(model + "-other", "qwen2", num_hidden_layers=1, seed=1)
    save_classifier(model + "-reward", ["score"], num_hidden_layers=1)
    options |= {"prompts": PROMPTS[:3], "reward": f"classifier:{model}-reward", "max_completion_length": 4}
    return tetherlm.evaluate(model=model, reference=other, **options)


def served(model, **options):
    """The second prompt needs a larger cache, and so new graphs."""
    model, url, stop = save_tiny(model + "-chat", "qwen2", chat=True, num_hidden_layers=1), Future(), Future()

    def ask():
        try:
            with openai.OpenAI(base_url=url.result(), api_key="any", max_retries=0) as client:
                create = partial(client.chat.completions.create, model="any", seed=1)
                replies = [create(messages=[{"role": "user", "content": "ab" * size}]) for size in (1, 20)]
            return [reply.choices[0].message.content for reply in replies]
        finally:
            stop.set_result(None)

    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(ask)
        try:
            serve(
                ServeSettings(model=model, port=0, max_completion_length=5, **options), url.set_result, stop
            )
        finally:
            url.cancel()
    return replies.result()


# Each gives something that can be compared to rounding.
OTHER_JOBS = {"Trainer": own_loop, "generate": generate, "evaluate": evaluate, "serve": served}


@pytest.mark.parametrize("job", OTHER_JOBS.values(), ids=OTHER_JOBS)
def test_other_jobs_equal_the_cpus_and_replay_graphs(job, qwen_folder, caplog):
    with simulated_gpu() as gpu:
        result = job(qwen_folder, device="cuda", dtype="float32")
    assert gpu.graphs.replays and not gpu.hub_kernels
    assert "Running without" not in caplog.text
    scenarios._assert_close(result, job(qwen_folder, device="cpu", dtype="float32"))
