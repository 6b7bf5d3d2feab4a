import json
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForSequenceClassification

from tests.rewards.making import batch, reward_set
from tests.tiny import END, save_tiny, tiny_model, tiny_tokenizer
from tetherlm.errors import InputError, RewardError
from tetherlm.rewards import classifier

TEXTS = ["a", "a much longer reply", "12+3"]


def save_classifier(folder, labels, **overrides):
    config = tiny_model(**overrides).config
    config.id2label = dict(enumerate(labels))
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer(chat=True, bos=True).save_pretrained(folder)
    return model


def alone(model, text):
    ids = tiny_tokenizer()(text, return_tensors="pt")["input_ids"]
    return model(ids).logits[0].detach()


def scores(spec, rows):
    rewards = reward_set(spec)
    rewards.prepare("cpu")
    return rewards(rows).total


@pytest.mark.parametrize("pad_id", [0, END, None])
def test_a_labels_probability_equals_that_of_each_completion_alone(pad_id, tmp_path):
    model = save_classifier(tmp_path, ["BAD", "GOOD"], pad_token_id=pad_id, attention_dropout=0.5)
    expected = [alone(model, "<bos>" + text).softmax(0)[1].item() for text in [*TEXTS, ""]]
    assert scores(f"classifier:{tmp_path}:good", batch(*TEXTS, "")) == pytest.approx(expected, abs=1e-5)


def test_independent_labels_use_the_sigmoid(tmp_path):
    model = save_classifier(tmp_path, ["rude", "funny"], problem_type="multi_label_classification")
    expected = torch.sigmoid(alone(model, "<bos>a")[0]).item()
    assert scores(f"classifier:{tmp_path}:rude", batch("a")) == pytest.approx([expected], abs=1e-5)


def test_a_reward_model_scores_prompt_and_completion(tmp_path):
    model = save_classifier(tmp_path, ["score"])
    rows = batch("a", "b", "c", prompts=["q:", "<bos>q:", [{"role": "user", "content": "hi"}]])
    texts = ["<bos>q:a", "<bos>q:b", "<bos>user:hi<end>assistant:c<end>"]
    expected = [alone(model, text).item() for text in texts]
    assert scores(f"classifier:{tmp_path}", rows) == pytest.approx(expected, abs=1e-5)


def test_a_label_is_averaged_over_all_parts_of_a_long_text(tmp_path):
    model = save_classifier(tmp_path, ["BAD", "GOOD"], max_position_embeddings=4)
    first, second, short = (alone(model, f"<bos>{text}").softmax(-1)[1].item() for text in ("abc", "d", "e"))
    expected = [(4 * first + 2 * second) / 6, short]
    assert scores(f"classifier:{tmp_path}:GOOD", batch("abcd", "e")) == pytest.approx(expected, abs=1e-5)


def test_a_reward_model_never_scores_part_of_a_text(tmp_path):
    save_classifier(tmp_path, ["score"], max_position_embeddings=4)
    with pytest.raises(RewardError, match=r"has no score for .* over the 4 tokens.*--on-reward-error skip"):
        scores(f"classifier:{tmp_path}", batch("abc"))


@pytest.mark.parametrize(
    ("ending", "message"),
    [("two", "needs a label.*BAD, GOOD"), ("two:FINE", "no label.*BAD, GOOD"), ("causal", "would be random")],
)
def test_a_model_that_cannot_score_is_refused(ending, message, tmp_path):
    save_classifier(tmp_path / "two", ["BAD", "GOOD"])
    save_tiny(tmp_path / "causal")
    with pytest.raises(InputError, match=message):
        reward_set(f"classifier:{tmp_path}/{ending}").prepare("cpu")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_working_bytes_bounds_the_tensors_of_a_call(attention, tmp_path):
    save_classifier(tmp_path, ["score"], max_position_embeddings=4096)
    config = json.loads((tmp_path / "config.json").read_text()) | {"attn_implementation": attention}
    (tmp_path / "config.json").write_text(json.dumps(config))
    rewards = reward_set("length", f"classifier:{tmp_path}", max_completion_length=100)
    rewards.prepare("cpu")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        rewards(batch(*("a" * length for length in range(370, 400, 2)), prompts=["q" * 40] * 15))
    events = sorted(profiled.events(), key=lambda event: event.time_range.start)
    peak = max(accumulate(event.self_cpu_memory_usage for event in events))
    assert 0 < peak < rewards.working_bytes(10) - classifier._FIXED_BYTES < 20 * peak
    assert rewards.working_bytes(10) < rewards.working_bytes(500) < rewards.working_bytes()


def test_a_folder_with_no_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot load"):
        reward_set(f"classifier:{tmp_path}:GOOD").prepare("cpu")
