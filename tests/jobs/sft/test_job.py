import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, get_scheduler

import tetherlm
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import logged
from tetherlm.chat.format import ChatFormat
from tetherlm.cli.main import main
from tetherlm.errors import InputError

SYSTEM = "answer each sum with care"
ROWS = [{"question": f"{a}+{b}", "answer": str(a + b) * a} for a, b in ((1, 2), (2, 9), (3, 4), (4, 4))]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True)


def stock_loss(model):
    """By the stock model's own labels, on a padded batch."""
    tokenizer = tiny_tokenizer(chat=True)
    prompts = [f"<bos>system:{SYSTEM}<end>user:{row['question']}<end>assistant:" for row in ROWS]
    batch = tokenizer(
        [f"{prompt}{row['answer']}<end>" for prompt, row in zip(prompts, ROWS, strict=True)],
        padding=True,
        return_tensors="pt",
    )
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for own, prompt in zip(labels, prompts, strict=True):
        own[: len(tokenizer.encode(prompt))] = -100
    return model(batch["input_ids"], labels=labels).loss


def test_the_losses_and_the_model_are_those_of_the_stock_model_under_adamw(chat_model, tmp_path):
    adam = {
        "weight_decay": 0.5,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,
        "warmup_ratio": 0.3,
    }
    result = tetherlm.train_sft(
        model=chat_model,
        examples=ROWS,
        eval_examples=ROWS,
        output_dir=tmp_path,
        system_prompt=SYSTEM,
        max_steps=5,
        learning_rate=0.01,
        device="cpu",
        **adam,
    )
    model, losses = tiny_model(), []
    groups = [
        {"params": [one for one in model.parameters() if one.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.5), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.8, 0.9), 1e-4)
    schedule = get_scheduler("linear", optimizer, 2, 5)
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(stock_loss(model))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    metrics = logged(tmp_path)
    assert [row["loss"] for row in metrics] == pytest.approx([loss.item() for loss in losses], abs=1e-4)
    assert result.after["held_out_loss"] == pytest.approx(stock_loss(model).item(), abs=1e-4)
    tuned = AutoModelForCausalLM.from_pretrained(result.model_dir)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert (
        metrics[0]["computed_tokens"]
        < 3 * len(f"system:{SYSTEM}") + 4 * 15
        < 4 * len(f"system:{SYSTEM}user:1+2assistant:")
    )


def test_the_command_reads_a_store_skips_when_told_and_shows_what_is_learned(chat_model, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(
        "\n".join(map(json.dumps, [*ROWS, {"question": "a" * 200, "answer": "b"}]))
    )
    assert main(["ingest", str(tmp_path / "rows.jsonl"), "--store", str(tmp_path / "store")]) == 0
    command = [
        "sft",
        "--model",
        chat_model,
        "--examples",
        str(tmp_path / "store"),
        "--output-dir",
        str(tmp_path / "run"),
    ]
    assert main(command) == 2
    assert "line 5: the example has" in capsys.readouterr().err
    command += ["--on-long-prompt", "skip"]
    assert main([*command, "--dry-run"]) == 0
    shown = capsys.readouterr()
    assert "assistant:[[3<end>]]" in shown.out and "Skipped 1 of 5" in shown.err
    assert main([*command, "--lora-r", "2"]) == 0
    assert logged(tmp_path / "run")[0]["learning_rate"] == 2e-4
    assert "Loss" in (tmp_path / "run" / "report.html").read_text()


def test_pretrain_on_chat_rows_points_here(tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "hello there"}]}\n' * 9)
    with pytest.raises(InputError, match="tetherlm sft"):
        tetherlm.pretrain(corpus=tmp_path / "chat.jsonl", output_dir=tmp_path / "run")


def test_files_are_read_in_turn_and_each_example_is_encoded_once(chat_model, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "b.csv").write_text("prompt,completion,label\n5+5,11,0\n5+5,10,1\n")
    files = [str(tmp_path / name) for name in ("a.jsonl", "b.csv")]
    command = ["sft", "--model", chat_model, "--examples", *files, "--output-dir", str(tmp_path / "run")]
    with mock.patch.object(ChatFormat, "episodes", autospec=True, side_effect=ChatFormat.episodes) as encode:
        assert main([*command, "--num-train-epochs", "2"]) == 0
    assert encode.call_count == 5
    tokens = sum(len(answer) + 1 for answer in [*(row["answer"] for row in ROWS), "10"])
    assert [row["trained_tokens"] for row in logged(tmp_path / "run")] == [tokens] * 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("abcdef", {"max_length": 6}, "7 tokens, over the limit of 6.*never cut"),
        ("a" * 10**6, {}, "over the limit of 128"),
        ("abcdef", {"max_length": 6, "on_long_prompt": "skip"}, "all 1 examples were skipped"),
        ("a", {"max_length": 5000}, "above this model's 128"),
    ],
    ids=range(4),
)
def test_an_example_is_never_cut(chat_model, tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        tetherlm.train_sft(model=chat_model, examples=[{"text": text}], output_dir=tmp_path, **options)
