import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import trl

import tetherlm.trl
from tests.trl import against_stock as runs

SEVERAL = {"rewards": [runs.odd_start_or_none, runs.short_or_none], "reward_weights": [0.5, 2.0]}
CASES = {
    "plain": {},
    "unscored rows": {"rewards": [runs.odd_start_or_none]},
    "several rewards": SEVERAL,
    "lora": {"lora": True},
    "accumulation": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    "reuse": {"num_iterations": 2},
    "temperature, dapo and checkpointing": {
        "temperature": 0.7,
        "loss_type": "dapo",
        runs.CHECKPOINTING: True,
    },
    "adamw": {"optim": "adamw_torch", "learning_rate": 1e-3},
    "k3-reward": {"kl": "k3-reward"},
}


def assert_same_training(result):
    assert result["gap"] < 1e-5
    assert result["logged_advantage_gap"] < 1e-4
    # Otherwise the comparison would pass with no KL at all.
    assert result["moved"] > 1e-3
    assert result["largest_penalty"] > 0.02


@pytest.mark.parametrize("case", CASES)
def test_weights_equal_those_of_stock_trl_with_the_kl_in_a_reward_function(case, tmp_path):
    result = runs.compare_with_kl_in_reward_function(tmp_path, **CASES[case])
    assert_same_training(result)
    assert (result["unscored"] > 0) == ("rewards" in CASES[case])


def test_two_processes_with_groups_split_across_them(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.trl.against_stock", str(tmp_path)],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            cwd=Path(__file__).parents[2],
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in "01"]
    for by_case in results:
        assert by_case.keys() == runs.TWO_PROCESS_CASES.keys()
        for result in by_case.values():
            assert result["processes"] == 2
            assert_same_training(result)
    assert sum(by_case["everything at once"]["unscored"] for by_case in results) > 0


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ({"kl": "k3-ratio-loss", "scale_rewards": "group"}, {"scale_rewards": "group"}),
        ({"kl": "k3-loss"}, {"use_bias_correction_kl": False}),
        ({"beta": 0.0}, {"beta": 0.0}),
    ],
)
def test_an_in_loss_choice_or_no_kl_is_stock_trl(ours, stock, tmp_path):
    runs.starting_model().save_pretrained(tmp_path / "model")
    trainers = []
    for library, options in ((tetherlm.trl, ours), (trl, stock)):
        model = str(tmp_path / "model")
        trainers.append(runs.build(library, model, [runs.low_ids], tmp_path, **{"beta": runs.BETA} | options))
        assert runs.train(trainers[-1])[1] > 1e-3
    assert runs.largest_gap(*(trainer.model.state_dict() for trainer in trainers)) == 0
    ours_kl, stock_kl = ([line.get("kl") for line in trainer.state.log_history] for trainer in trainers)
    assert ours_kl == stock_kl
