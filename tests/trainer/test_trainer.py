"""`tetherlm.Trainer` as a user's loop calls it, against stock transformers with torch's AdamW."""

import gc
import math
import os
import re
import runpy
import weakref
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

import tetherlm
from tests import enumerable
from tests.distributed.together import in_processes
from tests.tiny import END, save_tiny, tiny_model, tiny_tokenizer
from tests.trainer.stock import ADAM, GROUPS, assert_same_model, coupled, stock_logprobs, stock_steps
from tetherlm import Episode, TetherError, Trainer
from tetherlm.memory import gauges
from tetherlm.models.forward.language_model import LanguageModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"


def trainer_of(model, **options):
    return Trainer(model, tokenizer=tiny_tokenizer(), **ADAM | options)


def in_one_call(trainer):
    return trainer.forward_backward(GROUPS, coupled)


def in_several_calls(trainer):
    return sum(trainer.forward_backward([group], coupled) for group in GROUPS)


def in_split_groups(trainer):
    trainer.logprobs(GROUPS)
    trainer.planner.plan = replace(trainer.planner.plan, micro_batch_tokens=1, split_above=1)
    return in_one_call(trainer)


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize("add_gradient", [in_one_call, in_several_calls, in_split_groups])
def test_it_equals_stock_transformers_with_adamw(family, add_gradient):
    ours, theirs = tiny_model(family), tiny_model(family)
    with trainer_of(ours) as trainer:
        for loss, norm in stock_steps(theirs, 3):
            assert add_gradient(trainer) == pytest.approx(loss, rel=1e-4)
            assert trainer.optim_step(0.01)["grad_norm"] == pytest.approx(norm, rel=1e-3)
        for model, reference in ((theirs, False), (tiny_model(family), True)):
            found = trainer.logprobs(GROUPS, reference=reference, temperature=0.7)
            expected = [stock_logprobs(model, group, 0.7) for group in GROUPS]
            torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)
            assert not found[0][0].requires_grad
        assert trainer.optim_step(0.01)["grad_norm"] == 0
    assert_same_model(ours, theirs)


def test_a_group_gets_a_second_pass_only_if_it_is_too_large_for_one(monkeypatch):
    passes, score = [], LanguageModel.score
    with trainer_of(tiny_model()) as trainer:
        monkeypatch.setattr(LanguageModel, "score", lambda *all: passes.append(len(all[1])) or score(*all))
        in_one_call(trainer)
        assert passes == [6]
        trainer.optim_step(0)
        in_split_groups(trainer)
        assert sum(passes[2:]) == 1 + 2 * 5


def _on_own_groups(folder, output, shard):
    rank = int(os.environ["RANK"])
    with pytest.raises(TetherError, match="differ in: seed"):
        Trainer(folder, seed=rank, lora_r=2, **ADAM)
    with Trainer(folder, shard=shard, **ADAM) as trainer:
        with pytest.raises(TetherError, match="a loss cannot call the trainer"):
            trainer.forward_backward(GROUPS[:rank], lambda *_: trainer.logprobs(GROUPS))
        with pytest.raises(Exception, match="division by zero"):
            trainer.forward_backward(
                GROUPS, lambda index, logprobs: coupled(index, logprobs) * (1 / (1 - rank))
            )
        trainer.forward_backward(GROUPS[:2] if rank else GROUPS[2:], coupled)
        trainer.optim_step(0.01)
        [group] = trainer.sample(["a"], num_generations=4, max_completion_length=5)
        assert len(set(trainer.world.gather(lambda: tuple(group)))) == 2
        trainer.forward_backward([] if rank else GROUPS[:1], coupled)
        trainer.save(output / "saved")
    with Trainer.load(output / "saved") as trainer:
        trainer.forward_backward(GROUPS[1:] if rank else [], coupled)
        trainer.optim_step(0.01)
        trainer.save_model(output / "model")


def test_two_processes_sum_their_gradients_and_share_a_failure(tiny_folder, tmp_path):
    scripts = [(_on_own_groups, (tiny_folder, tmp_path / str(shard), shard), {}) for shard in (False, True)]
    assert in_processes(2, tmp_path, *scripts) == [["finished"] * 2] * 2
    stock_steps(theirs := tiny_model(), 2)
    for shard in (False, True):
        assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / str(shard) / "model"), theirs)


def test_a_retry_after_running_out_of_memory_keeps_the_earlier_calls_gradient():
    ours, theirs, failures = tiny_model(), tiny_model(), [torch.OutOfMemoryError()] * 2

    def fail(_):
        if failures:
            raise failures.pop()

    with trainer_of(ours) as trainer:
        trainer.forward_backward(GROUPS[:1], coupled)
        # By now the layers above this one have added their part.
        with ours.model.layers[0].input_layernorm.weight.register_hook(fail):
            trainer.forward_backward(GROUPS[1:], coupled)
        trainer.optim_step(0.01)
    stock_steps(theirs, 1)
    assert not failures
    assert_same_model(ours, theirs)


def _late(value):
    """A loss that goes wrong only once other groups have been through their backward pass."""
    return lambda index, logprobs: coupled(index, logprobs) if index != 1 else value(logprobs)


MISUSES = [
    ([[Episode([4], [46])]], coupled, r"groups\[0\]\[0\] has the token id 46, outside"),
    ([[Episode([-100], [4])]], coupled, "token id -100"),
    ([GROUPS[0], [Episode([4], [5, 6], [0, 0])]], coupled, r"groups\[1\]\[0\] has no token in its mask"),
    ([[Episode([4], [])]], coupled, "no token in its mask"),
    ([[Episode([], [4])]], coupled, "empty prompt"),
    ([[Episode([4] * 100, [5] * 100)]], coupled, "200 tokens, and .* takes 128"),
    (GROUPS[0], coupled, r"for one episode, \[episode\]"),
    ([[]], coupled, "is empty"),
    ([[([4], [5])]], coupled, "Give a tetherlm.Episode"),
    (GROUPS, _late(lambda logprobs: logprobs[0]), r"group 1 is a tensor of shape \(3,\)"),
    (GROUPS, _late(lambda logprobs: None), "group 1 is None"),
    (GROUPS, _late(lambda logprobs: logprobs[0].sum().item()), "has no gradient"),
    (GROUPS, _late(lambda logprobs: logprobs[0].sum() * math.nan), "group 1 is nan"),
    (GROUPS, _late(lambda logprobs: logprobs[0].sum() / 0), "group 1 is -inf"),
]


def test_misuse_is_explained_and_changes_nothing():
    ours, theirs = tiny_model(), tiny_model()
    with trainer_of(ours, reference=False) as trainer:
        for earlier in ([], GROUPS[:1]):
            trainer.forward_backward(earlier, coupled)
            trainer.logprobs(GROUPS)
            trainer.planner.plan = replace(trainer.planner.plan, micro_batch_tokens=1, checkpoint_above=1)
            for groups, loss, message in MISUSES:
                with pytest.raises(TetherError, match=message):
                    trainer.forward_backward(groups, loss)
            with pytest.raises(ZeroDivisionError) as failure:
                trainer.forward_backward(GROUPS, _late(lambda _: 1 / 0))
            assert "group 1" in failure.value.__notes__[0]
        for call, message in [
            (lambda: trainer.logprobs(GROUPS, reference=True), "no reference"),
            (lambda: trainer.logprobs(GROUPS, temperature=0), "temperature is 0"),
            (lambda: trainer.optim_step(-1), "learning_rate is -1"),
            (lambda: trainer.sample("one prompt"), r"for one prompt, \[prompt\]"),
            (lambda: trainer.sample([{"role": "user", "content": "a"}]), "a list of messages"),
            (lambda: trainer.sample(["a"], num_generations=0), "num_generations"),
            (lambda: trainer.sample(["a"]), "lower max_completion_length"),
            (lambda: trainer.sample([[4.5]], max_completion_length=2), "token ids"),
            (lambda: trainer.decode(GROUPS[0]), "one episode"),
            (lambda: trainer.sample(pd.DataFrame({"prompt": ["a"]})), "a list of prompts"),
            (lambda: trainer.sample(["\ud83d"]), "half of a character"),
            (
                lambda: trainer.encode([{"prompt": "a", "completion": "b", "label": n} for n in (1, 0)]),
                "label",
            ),
            (lambda: trainer.forward_backward(GROUPS, coupled, no_grad=[False, True]), "indices"),
            (lambda: trainer.forward_backward(GROUPS, coupled, no_grad=[3]), "indices"),
            (lambda: trainer_of(ours), "Another trainer"),
        ]:
            with pytest.raises(TetherError, match=message):
                call()
        trainer.forward_backward(
            [*GROUPS[1:], GROUPS[0]], lambda index, each: 0 if index == 2 else coupled(0, each)
        )
        trainer.optim_step(0.01)
    stock_steps(theirs, 1)
    assert_same_model(ours, theirs)
    with pytest.raises(TetherError, match="closed"):
        in_one_call(trainer)


def test_an_episode_too_long_for_the_budget_is_refused_with_what_it_needs(monkeypatch):
    monkeypatch.setattr(gauges, "in_use", lambda device: 2**28)
    long = [[Episode([4], [5] * 20_000)]]
    with trainer_of(tiny_model(max_position_embeddings=2**15), memory="420MiB") as trainer:
        plan = trainer.planner.plan
        with pytest.raises(TetherError, match=r"--memory is 420 MiB, and this job needs about \d+MiB"):
            trainer.forward_backward(long, coupled)
        assert trainer.planner.plan == plan
        assert in_one_call(trainer) == pytest.approx(stock_steps(tiny_model(), 1)[0][0], rel=1e-4)


def test_what_the_caller_does_around_the_calls_changes_nothing():
    ours, theirs = tiny_model(), tiny_model()
    with torch.no_grad(), trainer_of(ours) as trainer:
        with torch.enable_grad():
            ours.zero_grad()
            ours(torch.tensor([[4]])).logits.sum().backward()
        with torch.inference_mode(), torch.autocast("cpu"):
            assert len(trainer.sample(["a"], num_generations=2.0, max_completion_length=np.int64(2))[0]) == 2
            trainer.forward_backward(GROUPS, coupled, temperature=np.float32(1))
            trainer.optim_step(torch.tensor(0.01))
    stock_steps(theirs, 1)
    assert_same_model(ours, theirs)


def test_closing_frees_the_weights(tiny_folder):
    with Trainer(tiny_folder, **ADAM) as trainer:
        in_one_call(trainer)
        held = [
            weakref.ref(one)
            for one in (trainer.model.head.weight, trainer.reference.head.weight, trainer.optimizer.gradient)
        ]
    gc.collect()
    assert [one() for one in held] == [None] * 3
    assert trainer.decode(GROUPS[2][0]) == "gh"


def test_a_max_length_is_kept_and_lets_a_longrope_model_take_the_fast_path():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}
    for max_length, is_fast in ((None, False), (64, True)):
        model = tiny_model("phi3", original_max_position_embeddings=64, rope_parameters=dict(rope))
        with trainer_of(model, max_length=max_length) as trainer:
            assert trainer.model.route.fast == is_fast
    with trainer_of(model, max_length=64) as trainer, pytest.raises(TetherError, match="takes 64"):
        trainer.logprobs([[Episode([4], [5] * 70)]])


def test_an_episode_is_immutable_and_is_made_from_any_sequences():
    episode = Episode(np.array([4, 5]), torch.tensor([6, 7]), (flag for flag in (1, 0)))
    assert episode == Episode(range(4, 6), [6, 7], torch.tensor([True, False]))
    assert (episode.completion_ids, episode.mask, episode.logprobs) == ((6, 7), (True, False), None)
    with pytest.raises(FrozenInstanceError):
        episode.mask = ()
    for arguments in (("ab", [4]), ([4], [[5]]), ([4], [5, 6], [1]), ([4], [5], [0.5])):
        with pytest.raises(TetherError):
            Episode(*arguments)


def test_samples_are_the_policys_own_and_each_call_draws_afresh(tmp_path):
    folder, tokenizer = save_tiny(tmp_path, chat=True), tiny_tokenizer(chat=True)
    messages = [{"role": "user", "content": "hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    options = {
        "num_generations": 3,
        "max_completion_length": 9,
        "temperature": 0.8,
        "stop_strings": ["a", "b"],
    }

    def two_calls(seed):
        with Trainer(folder, seed=seed, device="cpu") as trainer:
            calls = [trainer.sample(["hi", messages, ids, torch.tensor(ids)], **options) for _ in range(2)]
            episode = calls[0][0][0]
            assert trainer.decode(episode) == tokenizer.decode(
                episode.completion_ids, skip_special_tokens=True
            )
            return calls

    first, second = two_calls(0)
    assert two_calls(0) == [first, second] and first != second and two_calls(1)[0] != first
    assert [len(group) for group in first] == [3] * 4 and first[0] != first[1]
    stops = {END, *tokenizer.encode("ab")}
    for episode in (episode for group in first for episode in group):
        assert list(episode.prompt_ids) == ids and stops.isdisjoint(episode.completion_ids[:-1])
        [expected] = stock_logprobs(tiny_model(), [episode], 0.8)
        assert episode.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_loop_on_encoded_examples_learns_what_sft_does(tmp_path):
    folder = save_tiny(tmp_path / "model", chat=True)
    turns = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
    ]
    examples = [{"messages": turns}, {"messages": turns[2:]}]
    job = tetherlm.train_sft(
        model=folder, examples=examples, output_dir=tmp_path / "run", learning_rate=0.01, **ADAM
    )
    with Trainer(folder, **ADAM) as trainer:
        groups = trainer.encode(examples)
        assert [[one.sampled_count for one in group] for group in groups] == [[4], [2]]
        trainer.forward_backward(groups, lambda _, logprobs: -torch.cat(logprobs).sum() / 6)
        trainer.optim_step(0.01)
        trainer.save_model(tmp_path / "mine")
    assert_same_model(*map(AutoModelForCausalLM.from_pretrained, (tmp_path / "mine", job.model_dir)))


def test_the_examples_loop_ends_at_the_optimum(tmp_path):
    assert len(re.findall("\n", EXAMPLE.read_text())) < 40
    grpo_step, steps = runpy.run_path(str(EXAMPLE))["grpo_step"], 150

    def reward(_, episode):
        return enumerable.reward([episode.completion_ids])[0]

    with Trainer(enumerable.save_reference(tmp_path / "reference"), device="cpu") as trainer:
        for step in range(steps):
            grpo_step(
                trainer,
                ["c"] * 8,
                reward,
                enumerable.BETA,
                7e-3 * (1 - step / steps),
                length=enumerable.LENGTH,
            )
        trainer.save_model(tmp_path / "tuned")
    assert enumerable.distance_from_optimum(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")) < 0.05
