import math
import random
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import tetherlm
from tests.tiny import tiny_model
from tests.tuning import logged, saved_weights, tune
from tetherlm.jobs.pretrain.texts import tokenizer_of

TEXT = "the cat sat on the mat. a dog's bone lay by the door.\n" * 40


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT)
    return tmp_path / "book.txt"


def pretrain(corpus, output_dir, **options):
    return tetherlm.pretrain(corpus=corpus, output_dir=output_dir, device="cpu", **options)


def test_it_reaches_the_entropy_of_a_known_source(tmp_path):
    # Each letter repeats the one three places back, or with chance 0.2 is its opposite.
    draw, letters = random.Random(0), [0, 1, 1]
    for _ in range(30_000):
        letters.append(letters[-3] ^ (draw.random() < 0.2))
    (tmp_path / "text").write_text("".join("ab"[letter] for letter in letters))
    result = pretrain(tmp_path / "text", tmp_path / "run", width=32, num_train_epochs=2)
    entropy = -(0.2 * math.log(0.2) + 0.8 * math.log(0.8))
    assert logged(tmp_path / "run")[-1]["held_out_loss"] == pytest.approx(entropy, abs=0.03)
    assert result.before["held_out_loss"] > 1


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_the_saved_model_gives_the_logged_held_out_loss(book, tmp_path, tokenizer):
    result = pretrain(book, tmp_path / "run", tokenizer=tokenizer, width=16, max_steps=20)
    model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    ids = [*AutoTokenizer.from_pretrained(result.model_dir).encode(TEXT), 0]
    tail = torch.tensor(ids[-round(len(ids) / 10) :])
    expected = torch.nn.functional.cross_entropy(model(tail[None]).logits[0, 2:-1], tail[3:])
    assert result.metrics["held_out_loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_store_trains_as_its_file_does(book, tmp_path):
    pretrain(book, tmp_path / "a", width=16, max_steps=5)
    tetherlm.ingest(book, tmp_path / "store").close()
    pretrain(tmp_path / "store", tmp_path / "b", width=16, max_steps=5)
    torch.testing.assert_close(saved_weights(tmp_path / "a"), saved_weights(tmp_path / "b"), atol=0, rtol=0)


def test_the_whole_pipeline(book, tmp_path, capsys):
    model = pretrain(
        book, tmp_path / "base", tokenizer="word", terminator="\\n", width=64, max_steps=60
    ).model_dir
    assert tetherlm.generate(model, temperature=0) == [
        "the cat sat on the mat . a dog's bone lay by the door ."
    ]
    assert tetherlm.generate(model, "the cat " * 999 + "bone lay by", temperature=0) == ["the door ."]
    tetherlm.generate(model, "the zebra and the zebra")
    assert "does not know 'zebra', 'and'." in capsys.readouterr().err

    options = {"temperature": 3.0, "beta": 0.01, "max_steps": 25, "num_generations": 16}
    tune(model, tmp_path / "tuned", prompts=[{"prompt": "the"}], reward="regex:door", **options)
    rewards = [row["reward"] for row in logged(tmp_path / "tuned")]
    assert fmean(rewards[-5:]) > fmean(rewards[:3]) + 0.2

    further = pretrain(book, tmp_path / "further", model=model, terminator="\\n", max_steps=1)
    assert further.before["held_out_loss"] == pytest.approx(logged(tmp_path / "base")[-1]["held_out_loss"])


@pytest.fixture(scope="module", params=[("char", None), ("char", "\n"), ("word", None), ("word", "<|>")])
def corpus(request, tmp_path_factory):
    tokenizer, terminator = request.param
    store = tmp_path_factory.mktemp("corpus")
    return tetherlm.ingest(
        store=store, texts=[TEXT + "é猫 <end>"], tokenizer=tokenizer, terminator=terminator
    )


@given(
    st.lists(
        st.sampled_from(["the", " ", "\n", "dog's", "'", "<end>", "<unk>", "<|>", "猫"]) | st.text(max_size=2)
    )
)
def test_the_models_tokenizer_equals_the_corpuss(corpus, pieces):
    text = "".join(pieces)
    assert tokenizer_of(corpus).encode(text) == corpus.encode(text)


def test_a_hugging_face_model_gets_the_stock_loss_and_gradient(tiny_folder, book, tmp_path):
    options = {"model": tiny_folder, "context": 16, "batch_size": 1000, "max_steps": 2, "held_out": 0}
    pretrain(book, tmp_path / "run", learning_rate=1e-3, **options)
    ids = torch.tensor([*AutoTokenizer.from_pretrained(tiny_folder).encode(TEXT), 1]).unfold(0, 17, 16)
    model = tiny_model()
    loss = model(ids, labels=ids).loss
    loss.backward()
    first, second = logged(tmp_path / "run")
    assert first["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert first["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm([w.grad for w in model.parameters()]).item(), rel=1e-4
    )
    assert second["loss"] < first["loss"]


def test_a_store_needs_the_models_tokenizer(tiny_folder, book, tmp_path):
    with tetherlm.ingest(book, tmp_path / "its", tokenizer=tiny_folder) as its:
        assert (
            pretrain(its, tmp_path / "a", model=tiny_folder, max_steps=1, lora_r=2).metrics["held_out_loss"]
            > 0
        )
        assert (
            len(tetherlm.generate(pretrain(its, tmp_path / "n", max_steps=1, width=8).model_dir, "the")) == 1
        )
    tetherlm.ingest(book, tmp_path / "chars").close()
    with pytest.raises(tetherlm.TetherError, match="another tokenizer"):
        pretrain(tmp_path / "chars", tmp_path / "b", model=tiny_folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 5000}, "too few for a context"),
        ({"lora_r": 4}, "Drop --lora-r"),
        ({"model": True, "context": 500}, "above this model's 128"),
        ({"model": True, "width": 8}, "--width is for a new"),
        ({"model": True, "tokenizer": "word"}, "its own tokenizer"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny_folder, book, tmp_path, options, message):
    with pytest.raises(tetherlm.TetherError, match=message):
        pretrain(book, tmp_path / "run", **options | ({"model": tiny_folder} if "model" in options else {}))


@pytest.mark.parametrize("name", ["candide_fr.txt", "wagahaiwa_nekodearu_ja.txt", "names.txt"])
def test_real_texts_train(public_data, tmp_path, name):
    terminator = "\\n" if name == "names.txt" else None
    result = pretrain(
        public_data / name, tmp_path, terminator=terminator, max_steps=20, batch_size=128, held_out=0.01
    )
    assert result.after["held_out_loss"] < result.before["held_out_loss"] - 0.3


def test_a_new_transformer_is_a_stock_llama_for_the_corpus_and_learns(tmp_path):
    (tmp_path / "text").write_text("abcd efg " * 200)
    options = {"model": "transformer", "layers": 1, "width": 32, "context": 16, "learning_rate": 0.02}
    result = tetherlm.pretrain(corpus=tmp_path / "text", output_dir=tmp_path / "run", **options)
    assert result.before["held_out_loss"] > 2 and result.after["held_out_loss"] < 0.5
    model, tokenizer = (
        kind.from_pretrained(result.model_dir) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert (type(model).__name__, model.config.vocab_size) == ("LlamaForCausalLM", len(tokenizer))
    ids = model.generate(**tokenizer("abc", return_tensors="pt"), max_new_tokens=6)
    assert tokenizer.decode(ids[0]) == "abcd efg "


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_config_starts_from_random_weights_that_follow_the_seed(as_folder, tmp_path):
    (tmp_path / "text").write_text("abcd efg " * 50)
    config = tiny_model("qwen3").config
    config.save_pretrained(tmp_path / "config")
    options = {
        "model": tmp_path / "config" if as_folder else config,
        "context": 8,
        "max_steps": 1,
        "tokenizer": "word",
    }
    runs = [
        tetherlm.pretrain(corpus=tmp_path / "text", output_dir=tmp_path / str(place), seed=seed, **options)
        for place, seed in enumerate((0, 0, 1))
    ]
    assert runs[0].metrics["loss"] == runs[1].metrics["loss"] != runs[2].metrics["loss"]
    saved = AutoModelForCausalLM.from_pretrained(runs[0].model_dir).config
    assert (
        saved.model_type == "qwen3"
        and saved.vocab_size == len(AutoTokenizer.from_pretrained(runs[0].model_dir)) < 10
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 2}, "--model transformer"),
        ({"model": "transformer", "width": 50}, "multiple of 32"),
        ({"model": "transformer", "lora_r": 2}, "Drop --lora-r"),
        ({"corpus": [{"text": "a"}]}, "not of files"),
    ],
)
def test_settings_that_do_not_fit_a_new_model(options, message, tmp_path):
    (tmp_path / "text").write_text("abcd efg " * 50)
    with pytest.raises(tetherlm.TetherError, match=message):
        tetherlm.pretrain(**{"corpus": tmp_path / "text", "output_dir": tmp_path / "run"} | options)
