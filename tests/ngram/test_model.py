import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models.comparing import assert_samples_as_stock, assert_scores_as_stock, routed, warnings_in
from tests.tiny import END, tiny_tokenizer
from tetherlm.errors import InputError
from tetherlm.models.io.saving import save_model
from tetherlm.models.io.source import ModelSource
from tetherlm.ngram import NgramConfig, NgramModel
from tetherlm.ngram.training import label_logps


@pytest.fixture
def module():
    torch.manual_seed(0)
    made = NgramModel(NgramConfig(46, context=3, embedding_size=8, hidden_size=12, eos_token_id=END))
    # Larger weights, so that the context shows in the next token.
    for weight in made.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return made.eval()


@pytest.fixture
def folder(module, tmp_path):
    save_model(tmp_path, module, ModelSource(module, tiny_tokenizer()).files_to_save(), torch.float32, {})
    return tmp_path


def test_the_auto_classes_load_identical_weights(module, folder):
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert isinstance(loaded, NgramModel)
    assert (loaded.config.context, loaded.config.eos_token_id) == (3, END)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), atol=0, rtol=0)


def test_stock_generate_is_greedy_over_the_forward_and_ignores_padding(module, folder):
    prompts = torch.tensor([[5, 6, 7, 8], [0, 0, 0, 9]])
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    generated = loaded.generate(prompts, attention_mask=prompts > 0, max_new_tokens=6, eos_token_id=None)
    for row, ids in zip(generated.tolist(), [[5, 6, 7, 8], [9]], strict=True):
        for _ in range(6):
            ids.append(int(module(torch.tensor([ids])).logits[0, -1].argmax()))
        assert row[4:] == ids[-6:]


def test_a_newer_format_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    assert config["format_version"] == 1
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    for load in (AutoModelForCausalLM.from_pretrained, ModelSource):
        with pytest.raises(InputError, match=r"format version 2.*Upgrade tetherlm"):
            load(str(folder))


def test_only_the_last_tokens_of_the_same_document_count(module):
    def following(ids):
        return module(torch.tensor([ids])).logits[0, -1]

    torch.testing.assert_close(following([9, 5, 6, 7]), following([5, 6, 7]))
    torch.testing.assert_close(following([9, END, 7]), following([7]))
    assert (following([4, 6, 7]) - following([5, 6, 7])).abs().max() > 0.01


def test_the_loss_is_the_next_tokens_mean_log_prob(module):
    ids = torch.tensor([[5, 6, 7, 8]])
    output = module(ids, labels=ids)
    torch.testing.assert_close(output.loss, -output.logits[0].log_softmax(1)[[0, 1, 2], [6, 7, 8]].mean())


def test_it_is_scored_and_sampled_without_a_warning(folder, caplog):
    source = ModelSource(str(folder))
    model = routed(source.load(torch.float32))
    assert source.limit is None
    assert_scores_as_stock(model)
    assert_samples_as_stock(model)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("context", [3, 20])
def test_training_log_probs_and_gradient_equal_smoothed_cross_entropy(context):
    torch.manual_seed(0)
    model = NgramModel(NgramConfig(11, context, embedding_size=4, hidden_size=8))
    windows = torch.randint(11, (20, context + 1)).repeat(2, 1)
    logps = label_logps(model, windows)
    logits = model(windows[:, :-1]).logits[:, -1]
    cross_entropy = torch.nn.functional.cross_entropy
    torch.testing.assert_close(-logps, cross_entropy(logits, windows[:, -1], reduction="none"))
    losses = -logps.mean(), cross_entropy(logits, windows[:, -1], label_smoothing=0.008)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
