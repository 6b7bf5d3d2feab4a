"""Which tokens an example teaches, in each layout of data."""

import json
import re
from contextlib import closing
from unittest import mock

import pytest

from tests.chat.templates import TOOLS, assistant, chat_for, example, result, tokenizer_for, user
from tests.tiny import byte_tokenizer, tiny_tokenizer
from tetherlm.chat.format import ChatFormat
from tetherlm.errors import InputError
from tetherlm.prompts.examples import ExampleColumns
from tetherlm.prompts.prompt_set import load_prompts
from tetherlm.settings import ChatOptions, ColumnOptions

QWEN = byte_tokenizer("qwen2_5")
CALL = {"name": "find", "arguments": {"text": "x"}}
CALLED = '<tool_call>\n{"name": "find", "arguments": {"text": "x"}}\n</tool_call><|im_end|>'
DEEP = "[" * 1000 + "]" * 1000


def turns(*contents):
    return [(user, assistant)[place % 2](text) for place, text in enumerate(contents)]


def marked(*rows, tokenizer=QWEN, **options):
    """Each episode's text, with what is learned in [[ ]]."""
    chat, texts = ChatFormat(tokenizer, ChatOptions(), [tokenizer.eos_token_id]), []
    examples = load_prompts(
        list(rows), ColumnOptions(**options), accept=lambda rows: [True] * len(rows), columns=ExampleColumns
    )
    with closing(examples):
        for episode in (episode for row in examples for episode in chat.episodes(row)):
            text = tokenizer.decode(episode.prompt_ids)
            for token, learned in zip(episode.completion_ids, episode.mask, strict=True):
                text += f"[[{tokenizer.decode(token)}]]" if learned else tokenizer.decode(token)
            texts.append(text.replace("]][[", ""))
    return texts


def learned(*rows, **options):
    return ["".join(re.findall(r"(?s)\[\[(.*?)\]\]", text)) for text in marked(*rows, **options)]


def sharegpt(*pairs):
    return {"conversations": [{"from": role, "value": value} for role, value in pairs]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": turns("q", "a", "r", "b", "unanswered")}, "a<|im_end|>b<|im_end|>"),
        ({"messages": turns("q", "worked"), "answer": "7"}, "worked<|im_end|>"),
        (sharegpt(("human", "q"), ("gpt", "a")), "a<|im_end|>"),
        ({"prompt": turns("q", "a", "r"), "completion": [assistant("b")]}, "b<|im_end|>"),
        ({"prompt": turns("q", "a", "r"), "completion": turns("q", "a", "r", "b")}, "b<|im_end|>"),
        ({"prompt": turns("q", "It is"), "completion": " 7"}, " 7<|im_end|>"),
        ({"instruction": "q", "input": "i", "output": "a"}, "a<|im_end|>"),
        ({"problem": "q", "answer": 7, "solution": "so 7"}, "so 7<|im_end|>"),
        ({"question": "q", "answer": 7}, "7<|im_end|>"),
        ({"prompt": "q", "prompt_id": "f0", "messages": turns("q", "a", "r", "b")}, "a<|im_end|>b<|im_end|>"),
        ({"query": "q", "tools": json.dumps([{"name": "find"}]), "answers": json.dumps([CALL])}, CALLED),
        ({"messages": [user("q") | {"id": 1}, assistant("a", id=2, parent_id=1)]}, "a<|im_end|>"),
        ({"messages": turns("q", "a"), "chosen": turns("q", "a"), "rejected": "b"}, "a<|im_end|>"),
        ({"question": "q", "answer": "a", "chosen": "b", "rejected": "c"}, "a<|im_end|>"),
        ({"query": "q", "tools": ["find"], "answers": '["a"]'}, '["a"]<|im_end|>'),
        ({"text": "once upon"}, "nce upon<|im_end|>"),
        ({"text": "once upon<|im_end|>"}, "nce upon<|im_end|>"),
        ({"text": "once upon<|im_end|>\n"}, "nce upon<|im_end|>"),
    ],
)
def test_every_layout(row, expected):
    assert learned(row) == [expected]


def test_a_model_with_no_template_learns_the_answer_after_the_prompt():
    tokenizer = tiny_tokenizer(bos=True)
    assert marked({"prompt": "1+1:", "answer": "2"}, tokenizer=tokenizer) == ["<bos>1+1:[[2<end>]]"]
    assert marked({"text": "abc"}, tokenizer=tokenizer) == ["<bos>[[abc<end>]]"]


def test_a_prompt_template_that_holds_the_answer_is_learned_whole():
    row = {"instruction": "q", "output": "a"}
    assert learned(row, prompt_template="Q: {instruction} A: {output}") == [": q A: a<|im_end|>"]


@pytest.mark.parametrize("off", [0, False, "0.0"])
@pytest.mark.parametrize(
    "field", ["weight", "loss", "train", "training", "loss_mask", "step_loss_mask", "loss_weight"]
)
def test_a_marked_turn_is_context_but_is_not_learned(field, off):
    messages = [user("q"), assistant("bad", **{field: off}), user("r"), assistant("good", **{field: 1})]
    [text] = marked({"messages": messages})
    assert "\nbad<|im_end|>" in text and re.findall(r"\[\[.*", text) == ["[[good<|im_end|>]]"]


@pytest.mark.parametrize("bad", [0, False, "False"])
def test_a_reply_that_is_labelled_bad_is_never_learned(bad):
    rows = [
        {"prompt": "q", "completion": "good", "label": 1},
        {"prompt": "q", "completion": "bad", "label": bad},
    ]
    assert learned(*rows) == ["good<|im_end|>"]
    with pytest.raises(InputError, match="label is 'n/a'"):
        learned(*rows, rows[0] | {"label": "n/a"})
    assert len(learned(*rows, rows[0] | {"label": 2})) == 3


@pytest.mark.parametrize(
    "columns",
    [
        {"system": "s", "history": [["h", "i"]], "tools": TOOLS},
        {"System Prompt": "s", "history": json.dumps([["h", "i"]]), "tool_defs": json.dumps(TOOLS)},
        {"system": "s", "history": turns("h", "i"), "functions": [tool["function"] for tool in TOOLS]},
    ],
)
def test_system_history_and_tools_columns_are_shown(columns, caplog):
    messages = [{"role": "system", "content": "s"}, *turns("h", "i", "q")]
    context = QWEN.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert marked({"instruction": "q", "output": "a"} | columns) == [f"{context}[[a<|im_end|>]]"]
    assert marked({"messages": turns("q", "a")} | columns) == [f"{context}[[a<|im_end|>]]"]
    assert not caplog.messages


def test_a_label_that_the_replies_name_is_a_class(caplog):
    rows = [{"prompt": f"{n}", "completion": ("even", "odd")[n % 2], "label": n % 2} for n in range(10)]
    assert len(learned(*rows)) == 10 and not caplog.messages
    assert len(learned(*(row | {"completion": row["prompt"]} for row in rows))) == 5
    assert "Left out 5 of 10 rows" in caplog.text


@pytest.mark.parametrize(
    ("columns", "is_text"),
    [
        ({"history": [[1, 2], [3, 4]]}, True),
        ({"history": [{"from": "the left bank", "to": "the right bank"}]}, True),
        ({"history": ["Who is Ann, then?", "A girl with pears."]}, True),
        ({"system": {"rules": "Count each pear once."}}, True),
        ({"functions": [{"code": "x + 1"}]}, False),
    ],
)
def test_a_column_that_only_has_a_chat_columns_name_is_not_shown(columns, is_text, caplog):
    row = {"prompt": "q", "completion": "a"}
    assert marked(row | columns) == marked(row)
    assert ("will not see" in caplog.text) == is_text


def test_the_answers_column_is_never_shown():
    [text] = marked({"prompt": "q", "system": "Linux"}, answer_column="system")
    assert text.count("Linux") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": []},
        {"reasoning_content": False},
        {"thinking": True},
        {"tool_calls": "[]"},
        {"tool_calls": "null"},
        {"function_call": {"name": None, "arguments": None}},
    ],
)
def test_an_empty_field_is_no_reasoning_and_no_call(fields):
    row = {"messages": [user("q"), assistant("a", **fields)]}
    assert learned(row, tokenizer=tokenizer_for("llama3_1")) == ["a<|eot_id|>"]


@pytest.mark.parametrize(("name", "prefill"), [("qwen3", "think"), ("gptoss", "a"), ("gptoss", "final")])
def test_a_prefill_is_not_mistaken_for_the_templates_own_text(name, prefill):
    [text] = learned({"prompt": turns("q", prefill), "completion": " 7"}, tokenizer=tokenizer_for(name))
    assert re.fullmatch(r" 7<\|\w+\|>", text)


@pytest.mark.parametrize(
    ("turn", "ending", "expected"),
    [
        ("{{ m.role }}: {{ m.content }};", "assistant:", " a<|im_end|>"),
        (
            "{{ m.role }}:({{ m.content }})<|end|>",
            "{{ 'assistant:' if add_generation_prompt }}",
            "(a)<|end|>",
        ),
    ],
    ids=["always opens a reply", "closes with text before its end token"],
)
def test_a_turn_ends_where_the_template_ends_it(turn, ending, expected):
    tokenizer = byte_tokenizer("{% for m in messages %}" + turn + "{% endfor %}" + ending)
    assert learned({"messages": turns("q", "a")}, tokenizer=tokenizer) == [expected]


def test_a_system_column_that_the_prompt_holds_is_not_shown_twice():
    system = {"role": "system", "content": "Be brief."}
    assert marked({"messages": [system, *turns("q", "a")], "system": "Be brief."})[0].count("brief") == 1
    row = {"system": "Be brief.", "question": "q", "answer": "a"}
    assert marked(row, prompt_template="{system} {question}")[0].count("brief") == 1


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma4", "deepseekv3_v5"])
def test_every_spelling_of_a_call_and_its_result_gives_the_same_tokens(name):
    def text(calling, answering):
        return marked(
            {"messages": [user("q"), calling, answering, assistant("a")]}, tokenizer=tokenizer_for(name)
        )

    expected = text(assistant("", ("find", {"text": "x"})), result("R"))
    as_text = CALL | {"arguments": json.dumps(CALL["arguments"])}
    padded = CALL | {"arguments": {"text": "x", "count": None}}
    tool = {"role": "tool", "content": "R"}
    for spelling in [
        ({"role": "assistant", "tool_calls": [{"type": "function", "function": as_text}]}, tool),
        ({"role": "assistant", "tool_calls": [{"function": padded, "id": None}], "content": None}, tool),
        ({"role": "assistant", "tool_calls": json.dumps([CALL])}, tool),
        (
            {"role": "assistant", "function_call": as_text},
            {"role": "function", "name": "find", "content": "R"},
        ),
        ({"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "R"}),
        (
            {"from": "gpt", "value": f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"},
            {"from": "tool", "value": "<tool_response>\nR\n</tool_response>"},
        ),
    ]:
        assert text(*spelling) == expected


def test_a_null_in_json_text_is_an_argument():
    call = json.dumps({"name": "find", "arguments": {"text": None}})
    assert '{"text": null}' in learned(sharegpt(("human", "q"), ("function_call", call)))[0]


def test_tools_that_the_system_text_lists_are_not_listed_again():
    row = sharegpt(("system", f"<tools>{json.dumps(TOOLS)}</tools>"), ("human", "q"), ("gpt", "a"))
    assert marked(row | {"tools": json.dumps(TOOLS)}) == marked(row)


def test_a_developer_message_is_a_system_one_where_the_template_knows_no_other():
    def text(role):
        return marked({"messages": [{"role": role, "content": "Be brief."}, *turns("q", "a")]})

    assert text("developer") == text("system")


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", ["gptoss", "lfm2_2_5", "gemma4_v5", "qwen3", "deepseek_r1_distill"])
def test_reasoning_reaches_the_template_under_any_name(name, field):
    [text] = learned(
        {"messages": [user("q"), assistant("SAID", **{field: "PONDERED"})]}, tokenizer=tokenizer_for(name)
    )
    assert re.findall("PONDERED|SAID", text) == ["PONDERED", "SAID"]


def test_a_rows_template_variables_are_used():
    row, tokenizer = {"messages": turns("q", "a")}, tokenizer_for("qwen3")
    assert learned(row, tokenizer=tokenizer) == ["<think>\n\n</think>\n\na<|im_end|>"]
    row["chat_template_kwargs"] = {"enable_thinking": False, "chat_template": "{{ messages }}"}
    assert learned(row, tokenizer=tokenizer) == ["a<|im_end|>"]


def test_a_template_that_drops_earlier_thoughts_teaches_each_turn_in_its_own_context():
    row = {"messages": turns("q", "<think>\none\n</think>\n\na", "r", "b")}
    first, second = marked(row, tokenizer=tokenizer_for("qwen3"))
    assert first.endswith("[[<think>\none\n</think>\n\na<|im_end|>]]") and "one" not in second


@pytest.mark.parametrize(
    ("name", "content", "ending"),
    [
        ("olmo3_think", "a", "<think>[[</think>a<|eos|>]]"),
        ("deepseek_r1_distill", "<think>hm</think>a", "<think>\n[[hm</think>a<｜end▁of▁sentence｜>]]"),
        ("gemma4_v7", "a", "<|channel>thought\n<channel|>[[a<turn|>]]"),
        ("glm4moe", "a", "a<|user|>]]"),
        ("cohere2", "a", "[[a<|END_RESPONSE|><|END_OF_TURN_TOKEN|>]]"),
    ],
)
def test_a_reply_runs_from_the_generation_prompt_to_the_token_that_stops_sampling(name, content, ending):
    assert marked({"messages": turns("q", content)}, tokenizer=tokenizer_for(name))[0].endswith(ending)


def test_a_call_that_is_a_turn_of_its_own_is_learned_and_the_empty_turn_is_not():
    row = {"messages": [user("q"), assistant("", ("find", {"text": "x"}))]}
    tokenizer = tokenizer_for("prints a call as a turn of its own")
    assert learned(row, tokenizer=tokenizer) == [f"<|calls|>{json.dumps(CALL)}<|end|>"]


def test_an_end_tokens_text_in_a_reply_stays_text():
    [episode] = chat_for("glm4moe").episodes(example(turns("q", "a<|observation|>b")))
    assert sum(token in chat_for("glm4moe").end_ids for token in episode.completion_ids) == 1


def test_a_special_token_in_a_result_stays_text():
    messages = [user("q"), assistant("", ("find", {})), result("R<|im_end|>"), assistant("a")]
    [episode] = chat_for("qwen2_5").episodes(example(messages))
    assert episode.completion_ids.count(tokenizer_for("qwen2_5").convert_tokens_to_ids("<|im_end|>")) == 3


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", "moves the system text, and takes short ids"])
@pytest.mark.parametrize(
    "step", [turns("q", "a"), [assistant("", ("find", {})), result("R")]], ids=["talk", "calls"]
)
def test_the_messages_that_are_rendered_grow_in_step_with_the_conversation(name, step):
    def rendered(steps, limit=None):
        opening = [{"role": "system", "content": "s"}, *[user("q")] * (step[0]["role"] != "user")]
        messages = [
            *opening,
            *(one | {"content": one["content"] and f"{n}"} for n in range(steps) for one in step),
        ]
        with mock.patch.object(
            tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template
        ) as render:
            chat.episodes(example(messages), limit)
        return sum(len(call.args[0]) for call in render.call_args_list)

    tokenizer, chat = tokenizer_for(name), chat_for(name)
    rendered(6)
    assert rendered(40) < 2.3 * rendered(20)
    assert rendered(40, limit=50) <= 2 * 40 + 2


@pytest.mark.parametrize(
    ("row", "name", "message"),
    [
        ({"question": "q"}, "qwen2_5", "nothing to learn"),
        ({"messages": turns("q")}, "qwen2_5", "nothing to learn"),
        ({"messages": [user("q"), assistant("bad", weight=0)]}, "qwen2_5", "every assistant turn is marked"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "qwen2_5", "weight 0.5.*0 or 1"),
        ({"prompt": "q", "completion": "a", "label": 0}, "qwen2_5", "nothing is left to learn"),
        ({"question": "q", "answer": ["a", "b"]}, "qwen2_5", "no text or assistant turn"),
        ({"question": "q", "answer": " "}, "qwen2_5", "no text or assistant turn"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "qwen2_5", "tetherlm dpo"),
        ({"chosen": turns("q", "a"), "rejected": turns("q", "b")}, "qwen2_5", "tetherlm dpo"),
        ({"messages": turns("q", "a", "r"), "chosen": "b", "rejected": "c"}, "qwen2_5", "tetherlm dpo"),
        ({"query": "q", "tools": TOOLS, "answers": "[]"}, "qwen2_5", "no text or assistant turn"),
        ({"parent_id": None, "role": "prompter", "text": "q"}, "qwen2_5", "one message of a tree"),
        (
            {"messages": [user("q") | {"id": 1}, *[assistant("a", id=2, parent_id=1)] * 2]},
            "qwen2_5",
            "a tree",
        ),
        (
            {"messages": [{"role": "system", "content": "s"}, *turns("q", "a")], "system": "t"},
            "qwen2_5",
            "differs",
        ),
        ({"text": "abc", "system": "s"}, "qwen2_5", "system, history or tools column"),
        ({"messages": [user("q"), assistant("", ("find", DEEP))]}, "qwen2_5", "nested more than"),
        ({"messages": turns("q", "a"), "tools": DEEP}, "qwen2_5", "nested more than"),
        ({"messages": turns("q", "a"), "tools": '[{"name": '}, "qwen2_5", "not a JSON schema"),
        ({"messages": [user("q"), assistant("", ("find", "{x"))]}, "qwen2_5", "Write the call as JSON"),
        ({"messages": turns("q", "a"), "tools": TOOLS}, "smollm2", "cannot show tools.*chatml-tools"),
        (
            {"messages": [user("q"), assistant("", ("find", {}))]},
            "smollm2",
            "leaves out an assistant's tool calls",
        ),
        (
            {"messages": [user("q"), assistant("a", ("find", {}))]},
            "llama3_1",
            "leaves out an assistant's text",
        ),
        (
            {"messages": [user("q"), assistant("a", thinking="hm")]},
            "qwen2_5",
            "leaves out an assistant's reasoning",
        ),
        ({"messages": turns("q", "<think>hm</think>a")}, "deepseekv3_v2", "drops or changes part"),
        ({"messages": [user("q"), result("R"), assistant("a")]}, "phi4", "leaves out a tool message"),
    ],
)
def test_a_row_that_cannot_be_learned_rightly_is_refused_with_the_cause(row, name, message):
    with pytest.raises(InputError, match=message):
        marked(row, tokenizer=tokenizer_for(name))


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("{{ m.content }}{{ m.content }}", "repeats an assistant's text"),
        ("{{ m.content }}{{ messages[0].content }}", "another message's text inside"),
        ("{{ 1 // 0 if m.role == 'assistant' else m.content }}", "template failed"),
    ],
)
def test_a_template_that_would_teach_other_text_is_refused(turn, message):
    template = "{% for m in messages %}{{ m.role }}:" + turn + "<|im_end|>{% endfor %}"
    with pytest.raises(InputError, match=message):
        asks = "{{ 'assistant:' if add_generation_prompt }}"
        marked({"messages": turns("q", "a")}, tokenizer=byte_tokenizer(template + asks))


def test_the_unknown_token_is_never_learned():
    tokenizer = tiny_tokenizer(chat=True)
    assert learned({"prompt": "Q", "answer": "a"}, tokenizer=tokenizer) == ["a<end>"]
    with pytest.raises(InputError, match="vocabulary lacks"):
        learned({"prompt": "q", "answer": "A"}, tokenizer=tokenizer)
