import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runs.made_up import episode, evaluation, grpo_run, write_run
from tetherlm.errors import InputError
from tetherlm.report import diagnosis, render, reward_hacking, tables, write_report
from tetherlm.report.charts import Curve, chart
from tetherlm.report.conversations import transcript
from tetherlm.report.history import MetricPoint, RunHistory, read_runs, same_prompts
from tetherlm.report.trends import trend


def text_of(*folders):
    body = write_report(folders, folders[0].parent / "page.html").read_text().split("<body>")[1]
    return " ".join(re.sub("<[^>]+>", " ", body).split())


def ramp(steps=40, **ends):
    """Metrics that go in a straight line between two values each."""
    return [{key: a + (b - a) * i / (steps - 1) for key, (a, b) in ends.items()} for i in range(steps)]


def points(values):
    return [MetricPoint(step, step, 1, value, value, value) for step, value in enumerate(values, 1)]


def diagnoses(path):
    return diagnosis.diagnoses(read_runs([path])[0])


def test_a_run_that_learns(tmp_path):
    text = text_of(grpo_run(tmp_path / "a", warnings=["Most completions are cut off."]))
    for expected in [
        "Held-out reward rose from 0.2 to 0.8 in 40 steps, at a KL of 3.1 nats",
        "Is it learning? Yes",
        "None of the usual signs",
        "Most completions are cut off.",
        "Reward, sampled 0.2 0.15 to 0.25 0.8 0.75 to 0.85",
        "pass@8 50% 100%",
        "What is 0+15? Before reward 0 Let us add the two After 40 steps reward 1 15",
        "sampling 60 s 38% rewards 10 s 6% scoring and update 80 s 50% other 10 s 6%",
        "measured peak 2.5 GiB planned 3 GiB budget 6 GiB weights 1 GiB 33% optimizer 2 GiB 67%",
        "kl k1-reward",
        *("Reward against KL", "KL to the reference", "Entropy nats", "Completion length", "Gradient norm"),
    ]:
        assert expected in text


@pytest.mark.parametrize(
    ("rewards", "held_out", "answer"),
    [
        ((0.2, 0.8), None, "On the training prompts, yes"),
        ((0.8, 0.2), None, "No: training reward fell"),
        ((0.7, 0.7), None, "No clear change"),
        ((0.5, 0.5), (0.5, 0.55), "No clear change"),
        ((0.2, 0.8), (0.5, 0.3), "No: held-out reward fell"),
    ],
)
def test_is_it_learning(tmp_path, rewards, held_out, answer):
    evals = [evaluation(0, held_out[0]), evaluation(40, held_out[1])] if held_out else []
    assert diagnoses(write_run(tmp_path, ramp(reward=rewards), evals=evals))[0].answer == answer


@pytest.mark.parametrize("reuse", [1, 4])
def test_noise_is_seldom_called_a_change(reuse):
    noise, false_alarms = random.Random(0).gauss, 0
    for _ in range(200):
        values = [value for _ in range(30) for value in [noise(0, 1)] * reuse]
        change = trend(
            RunHistory("", {"settings": {"num_iterations": reuse}}, {"reward": points(values)}), "reward"
        )
        false_alarms += change.rose or change.fell
    assert false_alarms <= 6


@pytest.mark.parametrize(
    ("metrics", "logs", "sign"),
    [
        ({"completion_length": (20, 200)}, {}, "Length rose"),
        ({"completion_length": (200, 2)}, {}, "Length fell"),
        ({"entropy": (2, 0.01)}, {}, "Entropy fell"),
        ({"entropy": (1, 6)}, {}, "turning into noise"),
        ({"kl": (0, 62), "completion_length": (20, 20)}, {}, "run away to 59.6 nats"),
        ({}, {"samples": [{"step": 40, "completion": "ooosoooooooodoouoood"}]}, "'ooosoooooooodoouoood'"),
        ({}, {"samples": [{"step": 40, "messages": episode(reply="so " * 40)}]}, "looks degenerate"),
        ({}, {"evals": [evaluation(0, 0.2), evaluation(40, 0.8, reply="ha" * 20)]}, "looks degenerate"),
        ({"truncated_share": (0, 0.9)}, {}, "cut off rose"),
        ({"rewards/format": (0, 1), "rewards/correct": (0.4, 0.1)}, {}, "while correct fell"),
        ({"reward": (1, 1), "kl": (-10, 20)}, {}, "no clear gain"),
        ({}, {"evals": [evaluation(0, 0.2), evaluation(40, 0.21)]}, "but held-out reward went"),
        (
            {},
            {"samples": [{"step": s, "prompt": str(s), "completion": "7"} for s in range(1, 41)]},
            "same reply",
        ),
    ],
)
def test_each_sign_of_gaming_is_named(tmp_path, metrics, logs, sign):
    gaming = diagnoses(write_run(tmp_path, ramp(**{"reward": (0.2, 0.8), **metrics}), **logs))[1]
    assert gaming.level == "warn" and len(gaming.reasons) == 1 and sign in gaming.reasons[0]


@pytest.mark.parametrize(
    ("metrics", "logs"),
    [
        ({"kl": (0, 59), "completion_length": (2000, 2000)}, {}),
        ({"kl": (0, 8), "completion_length": (3, 3)}, {}),
        ({"kl": (60, 59)}, {"settings": {"reference": "teacher"}}),
        (
            {},
            {"samples": [{"step": s, "prompt": str(s), "messages": episode(str(s) * 50)} for s in range(41)]},
        ),
    ],
)
def test_what_is_no_sign_of_gaming(tmp_path, metrics, logs):
    assert diagnoses(write_run(tmp_path, ramp(reward=(0.2, 0.8), **metrics), **logs))[1].level == "good"


def test_worked_solutions_are_seldom_called_repetitive(public_data):
    lines = (public_data / "math500.jsonl").read_text().splitlines()
    assert sum(reward_hacking.is_repetitive(json.loads(line)["solution"]) for line in lines) <= 5


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"prompts_fingerprint": "a"}, {"prompts_fingerprint": "b"}, False),
        ({"prompts_fingerprint": "a"}, {"prompts_fingerprint": "a", "examples": []}, True),
        ({}, {"prompts_fingerprint": "a"}, True),
        ({}, {"examples": evaluation(0, 0, prompt="other")["examples"]}, False),
    ],
)
def test_held_out_sets_of_one_size_are_told_apart(tmp_path, first, second, same):
    first, second = evaluation(0, 0.2) | first, evaluation(40, 0.8) | second
    assert same_prompts(first, second) == same
    assert ("Held-out reward rose" in text_of(grpo_run(tmp_path / "one", evals=[first, second]))) == same
    text = text_of(grpo_run(tmp_path / "a", evals=[first]), grpo_run(tmp_path / "b", evals=[second]))
    assert text.count("Reward, sampled") == (1 if same else 2)
    assert ("different held-out prompts" in text) == ("held-out prompts set 1 set 2" in text) == (not same)


def test_a_conversation_as_plain_text():
    assert transcript(episode("15\n16", "> 15")).splitlines() == [
        *("assistant reasons:", "  I should add.", "assistant calls:", '  add({"a": 7, "b": 8})'),
        *("> result of add:", ">   15", ">   16", "assistant:", "  > 15"),
        *("> user:", ">   Sure?", "assistant:", "  Yes."),
    ]


def test_an_agents_page_shows_whole_conversations_and_tool_errors(tmp_path):
    evals = [evaluation(0, 0.2), evaluation(40, 0.8)]
    for row in evals:
        row["sampled"] |= {"turns": 3, "tool_calls": 1.5, "tool_error_share": 0.25}
        row["examples"] = [row["examples"][0] | {"messages": episode()}]
    metrics = ramp(reward=(0.2, 0.8), turns=(2, 3), tool_calls=(1, 2), tool_error_share=(0.5, 0.5))
    text = text_of(write_run(tmp_path / "a", metrics, evals=evals))
    assert "result of add · inserted 15 assistant It is 15. user · inserted Sure? assistant Yes." in text
    assert "Turns 3 3 Tool calls 1.5 1.5 Tool errors 25% 25%" in text
    assert "Tool errors calls that ended in an error" in text and "Recently, 50% of tool calls" in text


def test_an_agents_segments_are_shown_with_how_often_it_forks(tmp_path):
    segments = [
        {"prompt": [{"role": "user", "content": asked}], "messages": episode()[:1]}
        for asked in ("7+8", "<b>So?")
    ]
    metrics = ramp(segments=(1.5, 1.5), forked_share=(0.25, 0.25), tool_calls=(1, 1))
    run = write_run(tmp_path / "a", metrics, samples=[{"step": 1, "prompt": "7+8", "segments": segments}])
    text = text_of(run)
    assert "Segment 2 of 2: what the agent sent user: &lt;b&gt;So? assistant reasons I should add." in text
    assert "Forked episodes whose agent rewrote its history" in text and "had 1.5 segments" in text
    assert [one.answer for one in diagnoses(run)[2:]] == ["In 25% of episodes"]


@pytest.mark.parametrize(
    ("calls", "errors", "tools", "answers"),
    [
        (1, (0.1, 0.5), None, ["Many of them fail"]),
        (1, (0.5, 0.05), None, ["Mostly"]),
        (0, (0, 0), ["add"], ["It is making none"]),
        (0, (0, 0), None, []),
    ],
)
def test_do_its_tool_calls_work(tmp_path, calls, errors, tools, answers):
    metrics = ramp(tool_calls=(calls, calls), tool_error_share=errors)
    assert [
        one.answer for one in diagnoses(write_run(tmp_path, metrics, settings={"tools": tools}))[2:]
    ] == answers


@pytest.mark.parametrize("reward", [None, []])
def test_distillation_is_judged_by_its_kl(tmp_path, reward):
    evals = [evaluation(step, 0) | {"pass_at_k": None} for step in (0, 40)]
    for row in evals:
        row["sampled"]["rewards"] = {}
    metrics = ramp(reward=(0, 0), no_signal_share=(1, 1), kl=(79, 40))
    text = text_of(write_run(tmp_path / "a", metrics, evals=evals, settings={"reward": reward}))
    assert "The KL to the reference fell from 77.5 to 41.5 nats per completion in 40 steps" in text
    assert "Is it learning? Yes" in text and "Is the text degenerating? None of the usual signs" in text
    assert not re.search("reward|signal", text.partition("Settings")[0], re.IGNORECASE)


def test_supervised_tuning_with_a_best_model(tmp_path):
    metrics, losses = ramp(loss=(4, 1)), {0: 3.0, 20: 1.5, 40: 2.0}
    metrics[19]["held_out_loss"], metrics[39]["held_out_loss"] = 1.5, 2.0
    evals = [{"step": step, "held_out_loss": loss} for step, loss in losses.items()]
    run = write_run(tmp_path / "a", metrics, kind="sft", evals=evals, result={"best": evals[1]})
    text = text_of(run)
    assert "Held-out loss is 2.000 nats per token" in text and "Is it overfitting? Perhaps" in text
    assert "The best model is that of step 20, with a held-out loss of 1.5. It is kept in best/." in text
    assert not re.search("Held-out prompts|Samples|eward", text)
    assert [point.mean for point in read_runs([run])[0].series["held_out_loss"]] == [3, 1.5, 2]


def test_the_best_model_by_reward_is_named(tmp_path):
    text = text_of(grpo_run(tmp_path / "a", result={"best": evaluation(30, 0.9)}))
    assert "The best model is that of step 30, with a held-out reward of 0.9." in text


def test_other_held_out_prompts_are_not_compared(tmp_path):
    evals = [evaluation(0, 0.1), evaluation(20, 0.5, prompts=9), evaluation(40, 0.7, prompts=9)]
    text = text_of(grpo_run(tmp_path / "a", evals=evals))
    assert "rose from 0.5 to 0.7 in 20 steps" in text and "held-out prompts changed" in text


def test_without_held_out_prompts_early_and_late_samples_are_shown(tmp_path):
    samples = [
        {"step": step, "row": step, "prompt": f"p{step}.", "completion": "x" * 5000 + "end", "reward": None}
        for step in range(1, 201)
    ]
    text = text_of(grpo_run(tmp_path / "a", 200, evals=[], samples=samples))
    assert re.findall(r"\bp(\d+)\.", text) == ["1", "2", "3", "4", "200", "199", "198", "197"]
    assert "3,603 characters left out" in text and "xend" in text and "unscored" in text


def test_pretraining(tmp_path):
    metrics = ramp(loss=(4, 1))
    metrics[19]["held_out_loss"], metrics[39]["held_out_loss"] = 1.5, 2.0
    samples = [{"step": step, "completion": f"text{step}"} for step in range(1, 41)]
    text = text_of(write_run(tmp_path / "a", metrics, kind="pretrain", samples=samples))
    assert "Held-out loss is 2.000 nats per token (perplexity 7.39) after 40 steps" in text
    assert "Is it learning? Yes" in text and "lowest, 1.500, at step 20" in text and "Perhaps" in text
    assert re.findall(r"text(\d+)", text) == ["1", "9", "17", "25", "33", "40"]


def test_an_overlay_lists_only_what_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a = grpo_run(Path("a/run"), identity={"prompts_fingerprint": "1"})
    b = grpo_run(Path("b/run"), settings={"kl": "k3-loss"}, identity={"prompts_fingerprint": "2"})
    assert tables.differing_settings(read_runs([a, b])) == [
        ("kl", ["k1-reward", "k3-loss"]),
        ("content of prompts", ["version 1", "version 2"]),
    ]
    assert write_report([a, b]) == Path("report.html") and write_report([a]) == a / "report.html"
    entropy = Path("report.html").read_text().split("<b>Entropy</b>")[1].split("</figure>")[0]
    assert re.findall("<title>(.*?)</title>", entropy) == ["a/run", "b/run"]


def test_an_unfinished_run_with_a_half_written_line(tmp_path):
    run = grpo_run(tmp_path / "a", 3, status="running", total_steps=50, evals=[evaluation(0, 0.2)])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    text = text_of(run)
    assert "unfinished at step 3 of 50" in text and "Too early to tell" in text and "unreadable" not in text
    with (run / "metrics.jsonl").open("a") as file:
        file.write("\n")
    assert "unreadable lines, from line 4" in text_of(run)


@pytest.mark.parametrize("kind", ["grpo", "sft", "pretrain"])
def test_a_run_with_no_step_yet(tmp_path, kind):
    assert "No step has finished yet" in text_of(write_run(tmp_path / "a", [], kind=kind))


def test_100_000_steps_give_a_small_page_that_keeps_a_spike(tmp_path):
    run = write_run(tmp_path, [])
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, 100_001):
            file.write(f'{{"step": {step}, "reward": {step}, "grad_norm": {999 if step == 54321 else 1}}}\n')
    tracemalloc.start()
    (history,) = read_runs([run])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 and len(render([history])) < 60_000
    assert max(point.high for point in history.series["grad_norm"]) == 999
    assert history.total("reward") == pytest.approx(100_000 * 100_001 / 2)


def test_points_lie_where_the_axes_say():
    drawn = chart("", "", [Curve("", 0, points([0.0, 0.2, 1.0, 0.6]))])
    x, y = ({label: at for at, label in ticks} for ticks in (drawn.x_ticks, drawn.y_ticks))
    expected = [(x["1"], y["0"]), (x["2"], y["0.2"]), (x["3"], y["1"]), (x["4"], y["0.6"])]
    assert expected == [(25, 100), (50, 80), (75, 0), (100, 40)]
    assert drawn.traces[0].line == "25,100 50,80 75,0 100,40"


@given(st.lists(st.floats(-1e99, 1e99), min_size=1, max_size=5), st.booleans())
def test_any_values_fit_inside_a_labelled_plot(values, log):
    drawn = chart("", "", [Curve("", 0, points(values))], log=log)
    assert all(0 <= float(part) <= 100 for part in re.split("[ ,]", drawn.traces[0].line))
    assert 2 <= len(drawn.y_ticks) == len({label for _, label in drawn.y_ticks}) <= 8


KEYS = ["reward", "kl", "loss", "held_out_loss", "seconds", "update_seconds", "entropy", "truncated_share"]
KEYS += ["tool_calls", "tool_error_share"]


@given(
    rows=st.lists(
        st.dictionaries(st.sampled_from(KEYS), st.none() | st.floats() | st.integers()), max_size=12
    ),
    kind=st.sampled_from(["grpo", "pretrain"]),
)
def test_any_metric_may_be_null_absent_or_extreme(tmp_path, rows, kind):
    (tmp_path / "run.json").write_text(
        json.dumps({"format": "tetherlm-run", "format_version": 1, "kind": kind})
    )
    lines = [json.dumps({"step": step, **row}) + "\n" for step, row in enumerate(rows, 1)]
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    page = render(read_runs([tmp_path]))
    assert 'id="outcome"' in page and not re.search(r"\b(nan|inf)\b|>None<", page)


def test_bad_arguments(tmp_path):
    a, b = grpo_run(tmp_path / "a", 2), write_run(tmp_path / "b", [], kind="pretrain")
    for folders, output, message in [
        ([tmp_path / "nowhere"], None, "nowhere is not a folder"),
        ([tmp_path], None, "has no run.json"),
        ([a, b], tmp_path / "both.html", "each kind separately"),
        ([a], a / "metrics.jsonl", "not an .html file"),
        ([], tmp_path / "none.html", "at least one"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(folders, output)
    assert sorted(item.name for item in tmp_path.iterdir()) == ["a", "b"]
