import copy
import math

import pyarrow.parquet
import pytest
import torch
import trl
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from trl.trainer import grpo_trainer

import tetherlm.trl
from tests.tiny import END, save_tiny, stock_logps, tiny_model, tiny_tokenizer
from tests.trl import against_stock as runs
from tests.trl.fixed_rollout import drop_in_gradient, fixed_trainer
from tetherlm.errors import InputError, RewardError, RunError

PROMPTS = [[4, 5], [6, 7, 8, 9, 10, 11]]
COMPLETIONS = [[12, END], [13, 14, 15, 16], [17, 18, END], [END], [19, 20, END], [21, END], [22, 23, 24, END]]
COMPLETIONS.append([25, 26, 27, 28])
REWARDS = [1.0, 0.0, 2.0, 0.5, None, 1.0, 2.0, 3.0]


def one_step(folder, policy, reference=None, rewards=REWARDS, **options):
    trainer = fixed_trainer(
        folder, policy, reference, tiny_tokenizer(), PROMPTS, COMPLETIONS, rewards, **options
    )
    trainer.train()
    return trainer


def row_logps(model, temperature=1.0):
    return [stock_logps(model, PROMPTS[row // 4], ids, temperature) for row, ids in enumerate(COMPLETIONS)]


def centred(values):
    """By groups of four, with None left out of the mean and given 0."""
    groups = [[value for value in values[start : start + 4] if value is not None] for start in (0, 4)]
    means = [sum(group) / len(group) for group in groups]
    return [0 if value is None else value - means[row // 4] for row, value in enumerate(values)]


def expected_advantages(policy, reference, beta, *, left_out=(), masks=None, temperature=1.0):
    pairs = zip(row_logps(policy, temperature), row_logps(reference, temperature), strict=True)
    kl = [
        ((p - r) * torch.tensor(masks[row] if masks else 1)).sum().item() for row, (p, r) in enumerate(pairs)
    ]
    kl = [None if REWARDS[row] is None or row in left_out else value for row, value in enumerate(kl)]
    return [a - beta * k for a, k in zip(centred(REWARDS), centred(kl), strict=True)], kl


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("masked", [(), (1, 7)])
def test_the_gradient_is_that_of_each_row_alone_by_the_plain_forward(family, masked):
    policy, reference = tiny_model(family), tiny_model(family, seed=1)
    options = {"beta": 0.3, "temperature": 0.8, "max_completion_length": 4}
    options["mask_truncated_completions"] = bool(masked)
    gradient = drop_in_gradient(policy, reference, tiny_tokenizer(), PROMPTS, COMPLETIONS, REWARDS, **options)

    advantages, _ = expected_advantages(policy, reference, 0.3, left_out=masked, temperature=0.8)
    rows = [a * logps.sum() for a, logps in zip(advantages, row_logps(policy, 0.8), strict=True)]
    (-sum(term for row, term in enumerate(rows) if row not in masked) / (8 * 4)).backward()
    torch.testing.assert_close(gradient, {name: weight.grad for name, weight in policy.named_parameters()})


def test_logs_show_the_kl_and_the_corrected_advantages(tmp_path):
    policy, reference = tiny_model(), tiny_model(seed=1)
    advantages, kl = expected_advantages(policy, reference, 0.3)
    trainer = one_step(tmp_path, policy, reference, beta=0.3, log_completions=True)

    scored = [row for row in range(8) if row != 4]
    total, line = sum(kl[row] for row in scored), trainer.state.log_history[0]
    assert line["kl_per_completion"] == pytest.approx(total / 7, abs=1e-5)
    assert line["kl"] == pytest.approx(total / sum(len(COMPLETIONS[row]) for row in scored), abs=1e-5)
    assert line["reward"] == pytest.approx(9.5 / 7)
    assert line["objective"] == pytest.approx((9.5 - 0.3 * total) / 7, abs=1e-5)
    table = pyarrow.parquet.read_table(tmp_path / "completions" / "completions_00001.parquet").to_pydict()
    assert table["advantage"] == pytest.approx(advantages, abs=1e-5)
    assert table["advantage"][4] == 0
    assert table["kl_per_completion"][:4] == pytest.approx(kl[:4], abs=1e-5)
    assert trainer.beta == 0.3


def test_tool_tokens_are_left_out_of_the_kl(tmp_path):
    policy, reference = tiny_model(), tiny_model(seed=1)
    masks = [[int(position != 1) for position in range(len(ids))] for ids in COMPLETIONS]
    advantages, _ = expected_advantages(policy, reference, 0.3, masks=masks)
    trainer = one_step(tmp_path, policy, reference, beta=0.3, tool_masks=masks)
    assert list(trainer._logs["advantages"]) == pytest.approx(advantages, abs=1e-5)


def changed_in_memory(folder):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(folder / "saved"))
    model.load_state_dict(tiny_model(seed=1).state_dict())
    return model


def trained_adapter(folder):
    config = LoraConfig(r=4, lora_dropout=0.3, init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(tiny_model(attention_dropout=0.5), config)


STARTS = {
    "attention dropout": lambda _: tiny_model(attention_dropout=0.5),
    "gpt2 with padding and dropout": lambda _: tiny_model("gpt2"),
    "dropout in modules and numbers": lambda _: tiny_model(
        "gpt_neox", attention_dropout=0.5, hidden_dropout=0.5
    ),
    "changed in memory": changed_in_memory,
    "trained adapter": trained_adapter,
}


@pytest.mark.parametrize("start", STARTS)
def test_the_kl_is_zero_at_the_first_step(start, tmp_path, caplog):
    trainer = one_step(tmp_path, STARTS[start](tmp_path))
    assert list(trainer._logs["extra"]["kl_per_completion"]) == [0] * 8
    assert "KL is not 0" not in caplog.text


def test_dropout_read_from_the_config_is_off_in_training_and_kept_for_saving(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 45}
    config = AutoConfig.for_model("falcon", **shape, attention_dropout=0.5, hidden_dropout=0.5)
    trainer = one_step(tmp_path, AutoModelForCausalLM.from_config(config))
    assert list(trainer._logs["extra"]["kl_per_completion"]) == [0] * 8
    assert trainer.model.config.hidden_dropout == 0.5


def test_dropout_left_on_is_measured_and_warned_of(tmp_path, caplog):
    trainer = one_step(tmp_path, tiny_model(attention_dropout=0.5), disable_dropout=False)
    assert trainer.state.log_history[0]["kl"] != 0
    assert "KL is not 0 before the first update" in caplog.text


def test_an_in_loss_choice_warns_of_shifted_positions(tmp_path, caplog):
    one_step(tmp_path, tiny_model("gpt2"), kl="k3-loss")
    assert caplog.text.count("padding shifts this model's positions") == 1


@pytest.mark.parametrize(
    ("options", "differences"),
    [
        (
            {"beta": 0.05, "loss_type": "dapo", "scale_rewards": "none", "disable_dropout": True},
            "kl='k1-reward' (TRL: 'k3-ratio-loss'), beta=0.05 (TRL: 0.0), "
            "scale_rewards='none' (TRL: 'group'), disable_dropout=True (TRL: False).",
        ),
        (
            {"beta": 0.0, "loss_type": "dr_grpo", "scale_rewards": "group", "disable_dropout": False},
            "loss_type='dr_grpo' (TRL: 'dapo').",
        ),
        ({"beta": 0.0, "loss_type": "dapo", "scale_rewards": "group", "disable_dropout": False}, None),
    ],
)
def test_one_line_names_the_defaults_that_differ_from_trls(options, differences, tmp_path, caplog):
    fixed_trainer(tmp_path, tiny_model(), None, tiny_tokenizer(), PROMPTS, COMPLETIONS, REWARDS, **options)
    lines = [line.partition("differ from TRL's: ")[2] for line in caplog.messages if "differ from" in line]
    assert lines == ([differences] if differences else [])


def test_k3_in_the_reward_warns(tmp_path, caplog):
    one_step(tmp_path, tiny_model(), kl="k3-reward")
    assert "known to collapse" in caplog.text


@pytest.mark.parametrize("rewards", [[0.7] * 3 + [None] + [1234.567] * 3 + [None], [None] * 8])
def test_with_no_signal_the_weights_do_not_move(rewards, tmp_path):
    trainer = one_step(tmp_path, tiny_model(), rewards=rewards, learning_rate=0.01)
    assert runs.largest_gap(trainer.model.state_dict(), tiny_model().state_dict()) == 0


def test_an_infinite_reward_or_kl_never_reaches_the_weights(tmp_path):
    policy, broken = tiny_model(), tiny_model()
    with pytest.raises(RewardError, match="'given' returned inf for completion 2"):
        one_step(tmp_path, policy, rewards=[0, 0, math.inf, 0, 0, 0, 0, 0])
    broken.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(RunError, match="KL is not finite at step 1"):
        one_step(tmp_path, policy, broken)
    assert runs.largest_gap(policy.state_dict(), tiny_model().state_dict()) == 0


@pytest.mark.parametrize("group_size", [1, 2])
def test_evaluation_uses_its_own_group_size(group_size, tmp_path):
    options = {"num_generations_eval": group_size, "per_device_eval_batch_size": 4, "beta": 0.5}
    trainer = runs.build(tetherlm.trl, runs.starting_model(), [runs.low_ids], tmp_path, **options)
    trainer.ref_model.load_state_dict(tiny_model(seed=1).state_dict())
    metrics = trainer.evaluate()

    assert metrics["eval_kl"] > 0.05
    rewards = torch.tensor(trainer._logs["rewards"]["low_ids"])
    objective = (rewards - 0.5 * torch.tensor(trainer._logs["extra"]["kl_per_completion"])).view(
        -1, group_size
    )
    expected = (objective - objective.mean(1, keepdim=True)).flatten()
    torch.testing.assert_close(torch.tensor(trainer._logs["advantages"]), expected)


def test_on_resume_the_reference_is_still_the_starting_model(tmp_path):
    def trainer(**options):
        return runs.build(tetherlm.trl, runs.starting_model(), [runs.low_ids], tmp_path, **options)

    unbroken = trainer(save_strategy="steps", save_steps=2)
    unbroken.train()
    resumed = trainer()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert runs.largest_gap(resumed.ref_model.state_dict(), tiny_model().state_dict()) == 0
    assert runs.largest_gap(resumed.model.state_dict(), unbroken.model.state_dict()) < 1e-6


def test_a_model_can_go_through_a_second_trainer(tmp_path):
    load = grpo_trainer.create_model_from_path
    model = one_step(tmp_path, tiny_model(), learning_rate=0.01).model
    start = copy.deepcopy(model.state_dict())
    second = one_step(tmp_path, model, learning_rate=0.01)
    assert second.state.log_history[0]["kl"] == 0
    assert runs.largest_gap(second.ref_model.state_dict(), start) == 0
    assert grpo_trainer.create_model_from_path is load


@pytest.mark.parametrize(
    ("owner", "name"), [(trl.GRPOTrainer, "_calculate_rewards"), (grpo_trainer, "create_model_from_path")]
)
def test_a_missing_hook_is_named(owner, name, tmp_path, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(InputError, match=f"needs TRL's {name}.*pip install 'trl>=1.20,<1.21'"):
        one_step(tmp_path, tiny_model())


def test_a_hook_that_trl_goes_round_is_named(tmp_path, monkeypatch):
    stock_loss = trl.GRPOTrainer._compute_loss
    monkeypatch.setattr(trl.GRPOTrainer, "compute_loss", lambda self, *args, **_: stock_loss(self, *args))
    with pytest.raises(InputError, match="needs TRL's _compute_loss"):
        one_step(tmp_path, tiny_model())
