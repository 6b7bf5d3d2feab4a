"""Another reference: a second stage keeps its anchor, and a student learns from a teacher."""

import pytest
import torch

import tetherlm
from tests import enumerable
from tests.tiny import save_tiny, stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, logged, tune
from tetherlm.errors import InputError

TEACHER = {"seed": 3, "hidden_size": 48, "num_hidden_layers": 2, "initializer_range": 0.12}


@pytest.mark.parametrize("rewarded", [True, False])
def test_a_student_of_another_shape_ends_at_the_teachers_optimum(rewarded, tmp_path):
    teacher = enumerable.model(**TEACHER)
    options = {
        "reference": enumerable.save_reference(tmp_path / "teacher", **TEACHER),
        "max_steps": 150,
        "learning_rate": 7e-3,
    }
    student = enumerable.save_reference(tmp_path / "student")
    _, policy = enumerable.train(
        student, tmp_path / "run", **options | ({} if rewarded else {"reward": None})
    )
    assert enumerable.distance_from_optimum(enumerable.model(), teacher, rewarded) > 0.25
    assert enumerable.distance_from_optimum(policy, teacher, rewarded) < 0.05


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_kl_is_to_the_reference_on_either_path_and_with_a_padded_table(family, tiny_folder, tmp_path):
    reference = save_tiny(tmp_path / "reference", family, seed=1, vocab_size=64)
    result = tune(tiny_folder, tmp_path / "run", reference=reference, max_steps=1, eval_prompts=PROMPTS[:1])
    assert result.before["kl"] > 0.1
    stock = tiny_model(family, seed=1, vocab_size=64)
    for row in logged(tmp_path / "run", "samples"):
        with torch.no_grad():
            expected = stock_logps(stock, row["prompt_ids"], row["completion_ids"]).sum().item()
        assert row["ref_logprob"] == pytest.approx(expected, abs=1e-4)
    save_tiny(reference, family, seed=2, vocab_size=64)
    for changed in (reference, None):
        with pytest.raises(InputError, match="content of reference changed"):
            tune(tiny_folder, tmp_path / "run", reference=changed, max_steps=2)


def test_a_reference_that_cannot_score_the_samples_is_refused(tiny_folder, tmp_path):
    tiny_tokenizer(characters="abc").save_pretrained(save_tiny(tmp_path / "other"))
    for options, message in (
        ({"reference": tmp_path / "other"}, "another vocabulary"),
        ({"reference": save_tiny(tmp_path / "short", max_position_embeddings=8)}, "takes 8 tokens"),
        ({"reference": tiny_folder, "beta": 0}, "no effect"),
    ):
        with pytest.raises(tetherlm.TetherError, match=message):
            tune(tiny_folder, tmp_path / "run", **options)
