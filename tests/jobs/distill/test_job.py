import copy
import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import tetherlm
from tests.episodes.own_agents import summarising
from tests.jobs.grpo.given_rollout import assert_same_gradient, gradient_of
from tests.scenarios import Game, StopError, record, stop_after
from tests.tiny import CHARACTERS, HYBRID, save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, logged, tune
from tetherlm.cli.main import main
from tetherlm.errors import InputError
from tetherlm.trainer.optimizer import Optimizer

VOCABULARY = len(tiny_tokenizer())
WIDE = {"hidden_size": 48, "seed": 3}


def distill(model, teacher, output_dir, **options):
    defaults = {
        "prompts": PROMPTS,
        "prompts_per_step": 3,
        "num_generations": 3,
        "max_completion_length": 6,
        "max_steps": 1,
        "learning_rate": 1e-2,
        "max_grad_norm": 0,
        "log_samples": -1,
        "device": "cpu",
    }
    return tetherlm.distill(model=model, teacher=teacher, output_dir=output_dir, **defaults | options)


def stock_kl(student, teacher, episode, temperature):
    """Summed over the sampled positions, by each model's stock forward on this sequence alone."""
    ids = torch.tensor([episode["prompt_ids"] + episode["completion_ids"]])
    size, first = min(student.config.vocab_size, teacher.config.vocab_size), len(episode["prompt_ids"]) - 1
    ours = (student(ids).logits[0, first:-1, :size] / temperature).log_softmax(-1)
    with torch.no_grad():
        logits = teacher(ids.clamp(max=teacher.config.vocab_size - 1)).logits[0, first:-1]
    kls = (ours.exp() * (ours - (logits / temperature).log_softmax(-1)[:, :size])).sum(-1)
    return kls[torch.tensor(episode.get("completion_mask", [1] * len(kls))).bool()]


def assert_first_step_is_the_formulas(student, teacher, folder, temperature=1.0, **options):
    gradient = {}

    def note_gradient(optimizer, _):
        gradient.update({name: weight.grad.clone() for name, weight in optimizer.masters.items()})

    with mock.patch.object(Optimizer, "step", note_gradient):
        distill(student, teacher, folder, temperature=temperature, **options)
    student, teacher = map(AutoModelForCausalLM.from_pretrained, (student, teacher))
    student.set_attn_implementation("eager")
    teacher.set_attn_implementation("eager")
    samples, (metrics,) = logged(folder, "samples"), logged(folder)
    kls = [
        torch.cat([stock_kl(student, teacher, one, temperature) for one in row.get("segments", [row])])
        for row in samples
    ]
    sums = [one.sum().item() for one in kls]
    assert [row["kl"] for row in samples] == pytest.approx(sums, abs=1e-4)
    assert metrics["kl"] == pytest.approx(sum(sums) / len(sums), abs=1e-4)
    assert metrics["loss"] == pytest.approx(torch.cat(kls).mean().item(), abs=1e-5)
    assert_same_gradient(gradient, gradient_of(torch.cat(kls).mean(), student))
    return samples


@pytest.mark.parametrize(
    ("student", "teacher", "temperature"),
    [
        ({"family": "gemma2"}, {"family": "gemma2", "final_logit_softcapping": 2.0, **WIDE}, 0.7),
        ({"family": "phi"}, {"family": "gpt2", "n_embd": 16, "vocab_size": VOCABULARY + 9}, 1.0),
        ({"family": "bloom"}, WIDE, 1.3),
        ({}, {"family": "bloom", **WIDE}, 1.0),
        ({}, {"family": "qwen3_5_text", **HYBRID}, 1.0),
    ],
    ids=["caps", "a padded teacher", "a plain student", "a plain teacher", "a recurrent teacher"],
)
def test_loss_and_gradient_equal_the_stock_forwards(student, teacher, temperature, tmp_path):
    models = save_tiny(tmp_path / "student", **student), save_tiny(tmp_path / "teacher", **teacher)
    assert_first_step_is_the_formulas(*models, tmp_path / "run", temperature)


def test_a_student_may_be_padded_further_and_sample_its_padding(tiny_folder, tmp_path):
    student = save_tiny(tmp_path / "student", vocab_size=VOCABULARY + 20, **WIDE)
    samples = assert_first_step_is_the_formulas(student, tiny_folder, tmp_path / "run")
    assert max(token for row in samples for token in row["completion_ids"][:-1]) >= VOCABULARY


@pytest.mark.parametrize("episodes", [{"environment_factory": Game}, {"agent": summarising}], ids=min)
def test_over_many_turns_only_the_students_own_tokens_count(episodes, inputs, tmp_path):
    options = episodes | {"max_completion_length": 30, "num_generations": 2}
    with mock.patch.object(Game, "get_reward", side_effect=AssertionError):
        samples = assert_first_step_is_the_formulas(
            inputs / "agent-model", inputs / "teacher", tmp_path, **options
        )
    assert any(0 in row["completion_mask"] or len(row.get("segments", ())) > 1 for row in samples)


def test_the_student_becomes_the_teacher_far_sooner_than_under_grpo(tmp_path, capsys):
    student, teacher = (save_tiny(tmp_path / str(seed), seed=seed, num_hidden_layers=1) for seed in (0, 1))
    options = {"prompts": ["a"], "eval_prompts": ["a"], "num_generations": 16, "max_completion_length": 2}
    options |= {"max_steps": 40, "learning_rate": 1e-2, "log_samples": 0}
    sampled = tune(student, tmp_path / "grpo", reward=None, reference=teacher, beta=1.0, **options)
    assert "tetherlm distill" in capsys.readouterr().err
    exact = distill(student, teacher, tmp_path / "distill", **options)
    assert exact.before["kl"] == pytest.approx(sampled.before["kl"])
    assert exact.after["kl"] < min(exact.before["kl"] / 5, sampled.after["kl"] / 2)


def test_the_command_speaks_of_the_kl_to_the_teacher_and_keeps_the_best(inputs, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    command = f"""distill --model {inputs}/model --teacher {inputs}/teacher --prompts {tmp_path}/rows.jsonl
        --eval-prompts {tmp_path}/rows.jsonl --eval-steps 4 --max-steps 8 --max-completion-length 4
        --learning-rate 1e-2 --device cpu --output-dir {tmp_path}/run""".split()
    assert main([*command, "--dry-run"]) == 0
    assert not (tmp_path / "run").exists()
    assert main(command) == 0
    said = "".join(capsys.readouterr()).replace(str(tmp_path), "")
    assert "KL to the teacher" in said and "reward" not in said.lower()
    for name in ("metrics", "samples", "evals"):
        assert "reward" not in json.dumps(logged(tmp_path / "run", name))
    best = json.loads((tmp_path / "run" / "best" / "evaluation.json").read_text())
    assert best["held_out_loss"] == min(row["held_out_loss"] for row in logged(tmp_path / "run", "evals"))
    assert best["held_out_loss"] == pytest.approx(best["kl"] / best["sampled"]["completion_length"])
    assert "KL to the teacher" in (tmp_path / "run" / "report.html").read_text()


def test_teacher_and_student_may_both_be_in_four_bits(tmp_path):
    pytest.importorskip("bitsandbytes")
    shape = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 1}
    student, teacher = (save_tiny(tmp_path / str(seed), seed=seed, **shape) for seed in (0, 1))
    options = {"lora_r": 2, "load_in_4bit": True}
    whole = distill(student, teacher, tmp_path / "whole", **options).metrics
    rounded = distill(student, teacher, tmp_path / "rounded", teacher_load_in_4bit=True, **options).metrics
    assert 1e-3 < abs(rounded["kl"] / whole["kl"] - 1) < 0.2
    assert rounded["grad_norm"] > 0


def test_a_loaded_teacher_is_left_as_it_is(tmp_path):
    teacher = tiny_model(**WIDE)
    before = copy.deepcopy(teacher.state_dict())
    distill(tiny_model(), teacher, tmp_path, tokenizer=tiny_tokenizer())
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in teacher.parameters())


def test_a_teacher_that_cannot_serve_is_refused(tiny_folder, tmp_path):
    other = save_tiny(tmp_path / "other")
    tiny_tokenizer(characters=CHARACTERS[::-1]).save_pretrained(other)
    with pytest.raises(InputError, match=r"The teacher .* has another vocabulary.*same tokenizer"):
        distill(tiny_folder, other, tmp_path / "run")
    with pytest.raises(InputError, match=r"The teacher .* takes 8 tokens"):
        distill(tiny_folder, save_tiny(tmp_path / "short", max_position_embeddings=8), tmp_path / "run")
    with pytest.raises(InputError, match="grpo --reference"):
        distill(tiny_folder, tiny_folder, tmp_path / "run", reward="length")


def test_a_run_resumes_only_with_its_own_teacher(inputs, tiny_folder, tmp_path):
    with pytest.raises(StopError):
        distill(inputs / "model", inputs / "teacher", tmp_path, max_steps=2, callback=stop_after(1))
    with pytest.raises(InputError, match="the content of teacher changed"):
        distill(inputs / "model", tiny_folder, tmp_path, max_steps=2)
    assert record(tmp_path)["status"] == "stopped"


def test_a_users_own_loop_gets_the_same_kls(inputs):
    episode = {"prompt_ids": [4, 5, 6], "completion_ids": [7, 8, 9], "completion_mask": [1, 0, 1]}
    group, seen = [tetherlm.Episode(*episode.values())], []
    with tetherlm.Trainer(inputs / "model", reference=inputs / "teacher", device="cpu") as trainer:
        trainer.forward_backward([group], lambda _, kls: seen.extend(kls) or kls[0].sum(), exact_kl=True)
    models = (AutoModelForCausalLM.from_pretrained(inputs / name) for name in ("model", "teacher"))
    torch.testing.assert_close(seen, [stock_kl(*models, episode, 1.0)], atol=1e-5, rtol=1e-4)
    with (
        tetherlm.Trainer(inputs / "model", reference=False, device="cpu") as trainer,
        pytest.raises(InputError, match="keeps no reference"),
    ):
        trainer.forward_backward([group], lambda _, kls: kls[0].sum(), exact_kl=True)
