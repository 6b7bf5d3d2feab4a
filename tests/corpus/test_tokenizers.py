import unicodedata
from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.corpus.samples import all_tokens, distinct_characters, text_of
from tetherlm.corpus import documents, model_tokenizer, tokenizers, word_counts
from tetherlm.corpus.corpus import open_corpus
from tetherlm.corpus.documents import parse_terminator, split_documents
from tetherlm.corpus.ingest import ingest, spool_text
from tetherlm.corpus.model_tokenizer import ModelTokenizer
from tetherlm.corpus.tokenizers import WORD_PATTERN, CharTokenizer, WordTokenizer
from tetherlm.errors import InputError

AWKWARD = st.text("ab'’ \n-.é\u0301猫7\u200d\xa0", max_size=60)


def streamed(tokenizer, text, terminator, cuts, batch):
    chunks = [text[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    with patch.object(documents, "BATCH_CHARACTERS", batch):
        return [
            token for ids in tokenizer.stream(split_documents([chunks], terminator)) for token in ids.tolist()
        ]


def words_by_hand(text):
    def in_word(index):
        return 0 <= index < len(text) and unicodedata.category(text[index])[0] in "LMN"

    words, joined = [], False
    for index, character in enumerate(text):
        inside = in_word(index) or (character in "'’" and in_word(index - 1) and in_word(index + 1))
        category = unicodedata.category(character)
        if inside and joined:
            words[-1] += character
        elif category[0] != "Z" and category not in ("Cc", "Cf"):
            words.append(character)
        joined = inside
    return words


@pytest.mark.parametrize("kind", ["char", "word"])
@given(
    AWKWARD | st.text("ab'", max_size=60),
    st.sampled_from([None, "\n", "aa", "a'a", " \n "]),
    st.lists(st.integers(0, 60)),
    st.integers(1, 9),
)
def test_where_reads_split_never_changes_the_tokens(kind, text, terminator, cuts, batch):
    def new():
        return CharTokenizer() if kind == "char" else WordTokenizer(limit=100)

    expected = []
    for document in text.split(terminator) if terminator else [text]:
        tokens = list(document) if kind == "char" else words_by_hand(document)
        expected += [token if len(token) <= 5 else "<unk>" for token in tokens] + ["<end>"]
    with patch.object(tokenizers, "LONGEST_WORD", 5):
        ids = streamed(tokenizer := new(), text, terminator, cuts, batch)
        assert ids == streamed(new(), text, terminator, [], 1000)
    assert [tokenizer.vocabulary[token] for token in ids] == expected


@given(AWKWARD | st.text(st.characters(max_codepoint=0x52F)))
def test_the_word_pattern_means_the_same_to_hugging_face(text):
    splitter = pre_tokenizers.Split(Regex(WORD_PATTERN), "removed", invert=True)
    assert [word for word, _ in splitter.pre_tokenize_str(text)] == words_by_hand(text)


@settings(max_examples=20)
@given(st.text(min_size=1))
def test_characters_decode_to_the_text(tmp_path_factory, text):
    corpus = ingest(store=tmp_path_factory.mktemp("store"), texts=[text])
    assert text_of(corpus) == corpus.decode(corpus.encode(text)) == text


def test_ids_outgrow_one_byte_and_two(store):
    text = "ab" * 20_000 + distinct_characters(70_000) + "ab" * 20_000
    assert text_of(ingest(store=store, texts=[text])) == text


def test_a_terminator_ends_documents_and_empty_ones_are_left_out(store):
    corpus = ingest(store=store, texts=["\nann\n\nbo\n", "", "cy"], terminator=r"\n")
    assert (corpus.documents, len(corpus), text_of(corpus)) == (3, 10, "ann\nbo\ncy\n")
    assert corpus.encode("a\nz") == [2, corpus.end_id, corpus.unknown_id]
    with pytest.raises(InputError, match="-1 is not a token id"):
        corpus.decode([-1])


def test_escapes_in_a_terminator():
    assert parse_terminator(r"\n。\t\x1e\u2029\\n\q") == "\n。\t\x1e\u2029\\n\\q"
    with pytest.raises(InputError, match="terminator is ''"):
        parse_terminator("")


def test_words_keep_case_and_apostrophes(store):
    ingest(store=store, texts=["Don't  stop, don't\t'stop' <end>", " \n"], tokenizer="word")
    corpus = open_corpus(store)
    assert text_of(corpus) == "Don't stop , don't ' stop ' < end >"
    assert (corpus.documents, corpus.encode("stop go")) == (1, [3, corpus.unknown_id])


@pytest.mark.parametrize("words_in_memory", [50, 10**6])
def test_the_most_frequent_words_are_kept_exactly(tmp_path, monkeypatch, words_in_memory):
    monkeypatch.setattr(word_counts, "WORDS_IN_MEMORY", words_in_memory)
    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 500)
    words = [f"w{number}" for number in np.random.default_rng(0).zipf(1.2, 20_000)]
    ranked = sorted(Counter(words).items(), key=lambda entry: (-entry[1], entry[0]))
    corpus = ingest(store=tmp_path, texts=[" ".join(words)], tokenizer="word", vocab_size=3000)
    assert ranked[2999][1] == 1
    assert corpus.vocabulary == ["<end>", "<unk>", *(word for word, _ in ranked[:3000])]
    assert corpus.describe()["unknown_share"] == sum(count for _, count in ranked[3000:]) / len(words)


def prose(count):
    pieces = [
        "the",
        "then",
        "cat's",
        "猫である。",
        "1234567",
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        ",",
        "🙂",
        "Ing",
    ]
    return "".join(np.random.default_rng(0).choice(pieces, count))


def trained(style):
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "bytes":
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
    elif style == "prepend":  # As Llama 2: the whole text is one word, with a mark before it.
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<unk>", "</s>"], show_progress=False)
    core.train_from_iterator([prose(2000)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize("style", ["bytes", "prepend", "bert"])
@pytest.mark.parametrize(
    "text", [prose(6000), prose(6000).replace(" ", "").replace("\n", "")], ids=["spaced", "solid"]
)
def test_a_long_document_gets_the_ids_of_the_stock_tokenizer(monkeypatch, style, text):
    monkeypatch.setattr(model_tokenizer, "PIECE_CHARACTERS", 1024)
    stock = trained(style)
    expected = [*stock.encode(text, add_special_tokens=False), stock.eos_token_id]
    for batch in 333, 10**6:
        assert streamed(ModelTokenizer.load(stock), text, None, [5, 4000], batch) == expected


def test_a_model_tokenizer_is_stored_with_the_corpus(store, tmp_path):
    stock = trained("bytes")
    stock.backend_tokenizer.enable_truncation(2)
    stock.save_pretrained(tmp_path / "model")
    ingest(store=store, texts=["the cat's", "then"], tokenizer=tmp_path / "model")
    corpus = ingest(store=store, texts=["猫である。"], append=True)
    expected = [token for text in ["the cat's", "then", "猫である。"] for token in [*stock.encode(text), 1]]
    assert all_tokens(corpus) == expected
    assert corpus.decode(corpus.encode("the 🙂")) == "the 🙂"
    assert corpus.vocabulary == stock.convert_ids_to_tokens(range(len(stock)))
    assert Tokenizer.from_str(corpus.tokenizer_json).get_vocab() == stock.get_vocab()
    assert corpus.has_tokenizer(stock) and corpus.has_tokenizer(str(tmp_path / "model"))
    assert not corpus.has_tokenizer("char") and not corpus.has_tokenizer(trained("bert"))
    stock.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert not corpus.has_tokenizer(stock)


def test_a_folder_with_no_usable_tokenizer_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"not char, word, or a model with a tokenizer\.json"):
        ingest(store=tmp_path / "store", texts=["a"], tokenizer=tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="cannot be read"):
        ingest(store=tmp_path / "store", texts=["a"], tokenizer=tmp_path)


@pytest.mark.parametrize("name", ["candide_fr.txt", "wagahaiwa_nekodearu_ja.txt"])
def test_real_texts(public_data, name):
    text = (public_data / name).read_text("utf-8-sig")
    assert text_of(spool_text([public_data / name])) == text
    assert text_of(spool_text([public_data / name], tokenizer="word")) == " ".join(words_by_hand(text))
