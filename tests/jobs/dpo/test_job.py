import copy
import json
import math
from unittest import mock

import pytest

import tetherlm
from tests.jobs.grpo.given_rollout import assert_same_gradient, gradient_of, nearby
from tests.scenarios import PAIRS
from tests.tiny import byte_tokenizer, stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import logged
from tetherlm.cli.main import main
from tetherlm.errors import InputError
from tetherlm.trainer.optimizer import Optimizer


def turns(*texts, first="user"):
    roles = (first, "assistant" if first == "user" else "user")
    return [{"role": roles[place % 2], "content": text} for place, text in enumerate(texts)]


TEXTS = [("the sky is", " blue", " bright green"), ("sum: 1", "2 in all", "3"), ("why", "?", " not, then")]
LAYOUTS = {
    "explicit text": [{"prompt": p, "chosen": a, "rejected": b} for p, a, b in TEXTS],
    "implicit text": [{"chosen": p + a, "rejected": p + b} for p, a, b in TEXTS],
    "explicit messages": [
        {"prompt": turns(p), "chosen": turns(a, first="assistant"), "rejected": turns(b, first="assistant")}
        for p, a, b in TEXTS
    ],
    "implicit messages": [
        {"chosen": turns("hi", "yes", p, a), "rejected": turns("hi", "yes", p, b)} for p, a, b in TEXTS
    ],
}


def dpo(model, examples, output_dir, **options):
    return tetherlm.train_dpo(model=model, examples=examples, output_dir=output_dir, device="cpu", **options)


def our_second_step(reference, policy, examples, folder, **options):
    """The run starts as `reference`, and is then made `policy`."""
    model, gradient, step = copy.deepcopy(reference), {}, Optimizer.step

    def note_gradient(optimizer, learning_rate):
        gradient.update({name: weight.grad.clone() for name, weight in model.named_parameters()})
        step(optimizer, learning_rate)

    options |= {"max_steps": 2, "learning_rate": 0.0, "max_grad_norm": 0, "eval_examples": examples}
    with mock.patch.object(Optimizer, "step", note_gradient):
        result = dpo(
            model, examples, folder, callback=lambda _: model.load_state_dict(policy.state_dict()), **options
        )
    return result.metrics, gradient


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_gradient_and_figures_equal_trls(layout, loss_type, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    # Two tokens span a prompt's end in only one of its replies, and the template ends a turn in a newline.
    tokenizer = byte_tokenizer("qwen2_5", merges=[("1", "2"), ("b", "l")])
    shape = {"vocab_size": 300, "max_position_embeddings": 512, "eos_token_id": tokenizer.eos_token_id}
    reference = tiny_model(num_hidden_layers=1, **shape)
    policy, options = nearby(reference), {"beta": 0.3, "loss_type": loss_type}
    chat = "off" if layout == "explicit text" else "auto"
    metrics, gradient = our_second_step(
        reference, policy, LAYOUTS[layout], tmp_path / "ours", tokenizer=tokenizer, chat=chat, **options
    )

    config = trl.DPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to="none", **options)
    rows = datasets.Dataset.from_list(LAYOUTS[layout])
    trainer = trl.DPOTrainer(policy, reference, config, train_dataset=rows, processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert_same_gradient(gradient, gradient_of(loss, policy))
    names = {
        "accuracy": "accuracies",
        "margin": "margins",
        "chosen_reward": "chosen",
        "rejected_reward": "rejected",
    }
    theirs = {ours: trainer._metrics["eval"][f"rewards/{name}"][0] for ours, name in names.items()}
    for name, value in (theirs | {"loss": loss.item()}).items():
        assert metrics[name] == pytest.approx(value, rel=1e-4, abs=1e-5), name
        assert metrics[f"held_out_{name}"] == pytest.approx(value, rel=1e-4, abs=1e-5), name


def test_where_one_reply_wins_three_pairs_in_four_the_margin_ends_at_ln_3(tmp_path):
    tokenizer, reference = tiny_tokenizer(), tiny_model(num_hidden_layers=1)
    pairs = [{"prompt": "x", "chosen": a, "rejected": b} for a, b in ("ab", "ab", "ba", "ab")]
    model = copy.deepcopy(reference)
    result = dpo(model, pairs, tmp_path, tokenizer=tokenizer, beta=0.5, max_steps=100, learning_rate=1e-3)

    def reward(reply):
        ids = tokenizer.encode("x"), tokenizer.encode(reply + tokenizer.eos_token)
        return 0.5 * (stock_logps(model, *ids) - stock_logps(reference, *ids)).sum().item()

    assert reward("a") - reward("b") == pytest.approx(math.log(3), abs=0.02)
    assert result.metrics["accuracy"] == 0.75
    assert result.metrics["margin"] == pytest.approx(math.log(3) / 2, abs=0.01)
    first = logged(tmp_path)[0]
    assert (first["loss"], first["margin"], first["accuracy"]) == (pytest.approx(math.log(2)), 0, 0.5)


def test_a_pair_computes_its_prompt_once(tiny_folder, tmp_path):
    pair = {"prompt": "a" * 40, "chosen": "bcd", "rejected": "efghi"}
    assert dpo(tiny_folder, [pair], tmp_path).metrics["computed_tokens"] == 40 + 3 + 5


def test_a_pair_over_the_limit_is_never_cut(tiny_folder, tmp_path, capsys):
    pairs = [PAIRS[0], {"prompt": "a", "chosen": "b", "rejected": "c" * 20}]
    with pytest.raises(InputError, match="22 tokens, over the limit of 16"):
        dpo(tiny_folder, pairs, tmp_path, max_length=16)
    dpo(tiny_folder, pairs, tmp_path, max_length=16, on_long_prompt="skip")
    assert "Skipped 1 of 2 pairs" in capsys.readouterr().err


def test_a_system_prompt_cannot_be_added_to_the_start_of_a_text(tmp_path):
    options = {"tokenizer": tiny_tokenizer(chat=True), "system_prompt": "be brief"}
    with pytest.raises(InputError, match="only the start of a text"):
        dpo(tiny_model(), LAYOUTS["implicit text"], tmp_path, **options)


def test_qlora_starts_at_the_reference_and_learns(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    options = {"lora_r": 2, "load_in_4bit": True, "max_steps": 3, "learning_rate": 1e-2}
    dpo(tmp_path / "model", PAIRS, tmp_path / "run", **options)
    first, *_, last = logged(tmp_path / "run")
    assert first["margin"] == 0 < last["margin"]


def test_the_command_names_equal_pairs_and_speaks_of_accuracy_and_margin(inputs, tmp_path, capsys):
    rows = [*PAIRS, {"prompt": "a", "chosen": "same", "rejected": "same"}]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = f"""dpo --model {inputs}/model --examples {tmp_path}/pairs.jsonl --learning-rate 1e-2
        --eval-examples {tmp_path}/pairs.jsonl --eval-steps 4 --max-steps 8 --device cpu
        --output-dir {tmp_path}/run""".split()
    assert main([*command, "--dry-run"]) == 0
    assert "1+1?[[?1+1<end>]]" in capsys.readouterr().out and not (tmp_path / "run").exists()
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert (
        f"1 of 8 rows, whose two sides are equal, or one of them blank: {tmp_path}/pairs.jsonl, line 8" in err
    )
    for text in (out, (tmp_path / "run" / "report.html").read_text()):
        assert "Accuracy" in text and "Margin" in text and "nats" not in text
    best = json.loads((tmp_path / "run" / "best" / "evaluation.json").read_text())
    assert best["held_out_loss"] == min(row["held_out_loss"] for row in logged(tmp_path / "run", "evals"))
