import pytest
import torch

from tests.models.comparing import EPISODES, assert_samples_as_stock, assert_scores_as_stock, routed
from tests.tiny import tiny_model
from tetherlm.models.io.adapters import add_lora


@pytest.mark.parametrize(
    "family", ["llama", "phi", "gemma2"], ids=["untied", "with a bias", "tied and scaled"]
)
def test_values_and_gradients_equal_those_of_pefts_own_forward(family):
    tokens = [EPISODES[0].prompt_ids[0], EPISODES[0].completion_ids[0]]
    module = add_lora(tiny_model(family), 2, 4, None, seed=0, tokens=sorted(set(tokens)))
    rows = [weight for name, weight in module.named_parameters() if "trainable_tokens_delta" in name]
    assert len(rows) == (1 if family == "gemma2" else 2)
    for weight in rows:
        torch.nn.init.normal_(weight, std=0.2)
    model = routed(module)
    assert model.route.fast
    assert_scores_as_stock(model)
    assert_samples_as_stock(model)
