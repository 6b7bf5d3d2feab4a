import math
import random
from itertools import pairwise
from statistics import fmean

import pytest

from tests import enumerable
from tests.tiny import save_tiny
from tests.tuning import logged, tune
from tetherlm.jobs.grpo.beta import AdaptiveBeta


def betas(estimates, target=1.0, start=0.1):
    beta, values = AdaptiveBeta(start), [start]
    for estimate in estimates:
        beta = beta.adapted(estimate, target, start)
        values.append(beta.value)
    return values


def test_it_rises_above_the_target_falls_below_it_and_rests_on_it():
    assert betas([2.0])[1] > 0.1 > betas([0.5])[1]
    assert betas([1.0] * 5) == pytest.approx([0.1] * 6)


def test_no_estimate_moves_it_by_much():
    values = betas([-1e9, 1e300, -1e300, 0.0, -3.0, 1e9])
    assert all(-0.0501 < math.log(after / before) < 0.1501 for before, after in pairwise(values))


@pytest.mark.parametrize(("estimate", "bound"), [(-5.0, 0.001), (50.0, 10.0)])
def test_it_stays_within_100_times_of_its_start(estimate, bound):
    assert betas([estimate] * 200)[-1] == pytest.approx(bound)


@pytest.mark.parametrize("start", [0.01, 1.0])
def test_it_holds_the_true_kl_at_the_target_although_many_estimates_are_negative(start):
    """The KL here drifts toward 0.1 / beta, and is measured with noise of twice the target."""
    noise, beta, kl, history = random.Random(0), AdaptiveBeta(start), 0.0, []
    for _ in range(3000):
        kl += 0.1 * (0.1 / beta.value - kl)
        history.append((kl, kl + noise.gauss(0, 2)))
        beta = beta.adapted(history[-1][1], 1.0, start)
    kls, estimates = zip(*history[500:], strict=True)
    assert fmean(estimate < 0 for estimate in estimates) > 0.25
    assert fmean(kls) == pytest.approx(1, abs=0.15)
    assert min(kls) > 0.4 and max(kls) < 2.5


@pytest.mark.parametrize("balance", [0.01, 0.05])
def test_a_slow_start_does_not_end_in_a_large_overshoot(balance):
    """As under AdamOptions, the policy moves at a steady pace, toward a KL of 1 if beta is `balance`."""
    noise, beta, distance, kls = random.Random(0), AdaptiveBeta(0.05), 0.0, []
    for _ in range(900):
        pull = 1 - distance * beta.value / balance
        distance += 0.01 * pull / math.hypot(pull, 0.3)
        kls.append(distance**2)
        beta = beta.adapted(kls[-1] + noise.gauss(0, distance / 4), 1.0, 0.05)
    assert max(kls) < 1.4 and fmean(kls[-150:]) == pytest.approx(1, abs=0.05)


def test_the_trainer_reaches_its_target_from_a_beta_that_would_miss_it(tmp_path):
    """At this beta the optimum's KL is 0.03."""
    reference = enumerable.save_reference(tmp_path / "reference")
    options = {"beta": 1.5, "target_kl": 0.6, "max_steps": 200, "prompts_per_step": 4}
    enumerable.train(reference, tmp_path / "run", lr_scheduler_type="constant", **options)
    lines = logged(tmp_path / "run")
    assert lines[0]["beta"] == 1.5 and lines[-1]["beta"] < 0.75
    assert fmean(line["kl"] for line in lines[-25:]) == pytest.approx(0.6, rel=0.35)


def test_beta_is_fixed_while_a_rollout_is_reused_and_survives_a_resume(tmp_path):
    model, options = save_tiny(tmp_path / "model"), {"target_kl": 0.01, "num_iterations": 2}
    tune(model, tmp_path / "whole", max_steps=7, **options)
    for steps in (3, 7):
        tune(model, tmp_path / "resumed", max_steps=steps, **options)
    values = [line["beta"] for line in logged(tmp_path / "whole")]
    assert values[:6:2] == values[1::2] and len(set(values)) == 4
    assert logged(tmp_path / "resumed") == logged(tmp_path / "whole")
