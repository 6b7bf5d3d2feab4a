import pytest
from tokenizers import AddedToken

from tests.rewards.making import batch, reward_set
from tests.tiny import tiny_tokenizer
from tetherlm.rewards.reward_set import SpecialTokens

THOUGHT = "[THINK]3[/THINK]7"


def decoded(*texts, skip=True, **fields):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in ("[THINK]", "[/THINK]")])
    tokenizer.add_tokens(["<plain>"])
    ids = tokenizer(list(texts))["input_ids"]
    return batch(
        *tokenizer.batch_decode(ids, skip_special_tokens=skip),
        completions_with_tags=tokenizer.batch_decode(ids),
        special_tokens=SpecialTokens.of(tokenizer, ids),
        **fields,
    )


def test_tags_are_told_from_padding_and_from_ordinary_tokens():
    found = decoded(THOUGHT + "<pad><plain> ").special_tokens
    assert found == SpecialTokens(frozenset(["[THINK]", "[/THINK]"]), frozenset(["<pad>"]))


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("spec", ["number", "exact"])
def test_built_in_rewards_read_the_last_part(spec, skip, caplog):
    rows = decoded(THOUGHT, "[THINK]7[/THINK]no", "[THINK]7[/THINK]\n", "7<pad>", skip=skip, answer=7)
    assert reward_set(spec)(rows).total == [1, 0, 1, 1]
    assert reward_set(spec)(decoded(THOUGHT, skip=skip, answer=37)).total == [0]
    assert not caplog.records


def test_a_pattern_reads_the_last_part_or_the_tags_that_were_kept(caplog):
    patterns = ("regex:^7$", "regex:37", r"regex:\[/THINK\]\d")
    assert list(reward_set(*patterns)(decoded(THOUGHT, skip=False)).by_function.values()) == [[0], [0], [1]]
    assert not caplog.records
    assert list(reward_set(*patterns)(decoded(THOUGHT)).by_function.values()) == [[1], [0], [0]]
    assert "skip_special_tokens" in caplog.text


@pytest.mark.parametrize(
    ("rows", "seen", "warnings"),
    [
        (decoded(THOUGHT), "37", 1),
        (decoded(THOUGHT, skip=False), THOUGHT, 0),
        (decoded("3<pad>7"), "37", 0),
        (decoded(THOUGHT, messages=[[{"content": "37"}]]), [{"content": "37"}], 1),
        (decoded(THOUGHT, messages=[[{"content": "7"}]]), [{"content": "7"}], 0),
    ],
)
def test_a_function_that_loses_tags_gets_one_warning(rows, seen, warnings, caplog):
    rewards = reward_set(lambda completion_ids: [0], lambda completions: [completions == [seen]])
    assert [rewards(rows).total for _ in range(2)] == [[1], [1]]
    assert caplog.text.count("skip_special_tokens") == caplog.text.count("'lambda_2'") == warnings
