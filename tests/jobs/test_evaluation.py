import itertools
import math
from statistics import fmean, stdev

import pytest
import torch

import tetherlm
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, logged, saved_weights, tune
from tetherlm.jobs.evaluate.pass_at_k import pass_at_k
from tetherlm.jobs.evaluate.statistics import t_quantile


def evaluate(model, **options):
    defaults = {"prompts": PROMPTS, "reward": digit_share, "max_completion_length": 5, "device": "cpu"}
    return tetherlm.evaluate(model=model, **defaults | options)


@pytest.mark.parametrize(
    ("degrees", "tabled"), [(1, 12.706), (4, 2.776), (5, 2.571), (10, 2.228), (100, 1.984)]
)
def test_t_quantiles_match_the_tables(degrees, tabled):
    assert t_quantile(degrees) == pytest.approx(tabled, rel=1.1e-3)


@pytest.mark.parametrize(("passed", "k"), [(0, 2), (1, 1), (2, 3), (5, 2), (1, 6)])
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passed, k):
    subsets = itertools.combinations(range(6), k)
    assert pass_at_k(6, passed, k) == pytest.approx(fmean(min(subset) < passed for subset in subsets))


def test_the_figures_follow_from_what_the_rewards_saw(tiny_folder, monkeypatch):
    monkeypatch.setattr("tetherlm.episodes.runner._COMPLETIONS_AT_ONCE", 12)
    seen = []

    def has_digit(completions, completion_ids):
        scores = [float(any(map(str.isdigit, text))) for text in completions]
        seen.extend(zip(scores, completion_ids, strict=True))
        return scores

    result = evaluate(tiny_folder, reward=[has_digit, "finished"], reward_weights=[2, 0], num_generations=4)
    sampled, greedy = seen[:28], seen[28:]
    means = [fmean(2 * score for score, _ in sampled[start : start + 4]) for start in range(0, 28, 4)]
    half = 2.447 * stdev(means) / math.sqrt(7)
    assert result["sampled"]["interval"] == pytest.approx(
        [fmean(means) - half, fmean(means) + half], abs=1e-3
    )
    assert result["sampled"]["rewards"]["has_digit"] == pytest.approx(fmean(means) / 2)
    assert result["sampled"]["completion_length"] == pytest.approx(fmean(len(ids) for _, ids in sampled))
    assert result["sampled"]["truncated_share"] == pytest.approx(fmean(ids[-1] != 1 for _, ids in sampled))
    assert result["pass_at_k"]["1"] == pytest.approx(fmean(means) / 2)
    assert result["pass_at_k"]["4"] == pytest.approx(fmean(mean > 0 for mean in means))
    assert result["greedy"]["reward"] == pytest.approx(fmean(2 * score for score, _ in greedy))
    for row, (_, ids) in zip(PROMPTS, greedy, strict=True):
        prompt = tiny_tokenizer()(row["prompt"], return_tensors="pt").input_ids
        assert (
            ids
            == tiny_model().generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :].tolist()
        )


@pytest.mark.parametrize("reference_family", ["llama", "gemma2"])
def test_the_kl_is_the_exact_sum_at_the_sampled_positions(tiny_folder, tmp_path, reference_family):
    seen = []

    def noting(prompts, completion_ids):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [0.5] * len(prompts)

    reference = save_tiny(tmp_path, reference_family, seed=1)
    result = evaluate(tiny_folder, reward=noting, reference=reference, num_generations=2, temperature=0.7)
    models, sums = (tiny_model(), tiny_model(reference_family, seed=1)), []
    for prompt, ids in seen[:14]:
        whole = torch.tensor([tiny_tokenizer().encode(prompt) + ids[:-1]])
        ours, theirs = ((model(whole).logits[0, -len(ids) :] / 0.7).log_softmax(-1) for model in models)
        sums.append((ours.exp() * (ours - theirs)).sum().item())
    assert result["kl"] == pytest.approx(fmean(sums), rel=1e-4)
    assert result["pass_at_k"] is None


def test_a_reference_with_too_few_embeddings_is_refused(tiny_folder, tmp_path):
    with pytest.raises(tetherlm.TetherError, match="has 40 embeddings"):
        evaluate(tiny_folder, reference=save_tiny(tmp_path, vocab_size=40))


def test_unscored_prompts_are_counted_apart(tiny_folder):
    result = evaluate(tiny_folder, reward=lambda prompts: [1 if text == "a" else None for text in prompts])
    assert result["sampled"]["reward"] == 1
    assert result["sampled"]["interval"] is None
    assert result["sampled"]["unscored_share"] == pytest.approx(6 / 7)


def test_evaluating_during_a_run_changes_no_training_and_equals_eval(tiny_folder, tmp_path):
    held_out = [{"prompt": "a much longer prompt than any that is trained on"}, {"prompt": "b"}]
    tune(tiny_folder, tmp_path / "plain")
    result = tune(tiny_folder, tmp_path / "watched", eval_prompts=held_out, eval_steps=2)
    torch.testing.assert_close(
        saved_weights(tmp_path / "watched"), saved_weights(tmp_path / "plain"), atol=0, rtol=0
    )
    assert [row["step"] for row in logged(tmp_path / "watched", "evals")] == [0, 2, 3]
    apart = evaluate(
        result.model_dir, prompts=held_out, reference=tiny_folder, num_generations=4, max_completion_length=6
    )
    assert result.before["kl"] == 0
    assert apart["sampled"] == result.after["sampled"]
    assert apart["kl"] == pytest.approx(result.after["kl"], rel=1e-3)
