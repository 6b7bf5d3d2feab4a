"""What sampled ids mean as a message, and which ids follow them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chat.templates import TOOLS, assistant, chat_for, example, tokenizer_for, user
from tetherlm.chat.messages import ChatPrompt

FAMILIES = [
    "qwen3", "qwen3_5_think", "gptoss", "glm4moe", "glm5_2", "gemma4_v5", "lfm2_2_5", "inkling", "muse_spark",
    "mistral_medium_3_5", "deepseekv4_1_flash", "nemotron_3_nano",
]  # fmt: skip


def parsed(name, text, ending="<|eos|>"):
    tokenizer = tokenizer_for(name)
    return chat_for(name).parse_reply(tokenizer.encode(text + ending), tokenizer.encode("q"), TOOLS)


def functions(message):
    return [call["function"] for call in message.get("tool_calls", ())]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_that_sft_teaches_is_read_back_as_that_turn(name):
    code = "  if x:\n    y = 2"
    turns = [
        assistant("It is 4."),
        assistant("It is 4.", reasoning_content="Two and two."),
        assistant("", ("find", {"text": code}), reasoning_content="I should look."),
        *[assistant("Let me see.", ("find", {"text": "007", "count": 7}))] * (name != "gptoss"),
    ]
    for turn in turns:
        [episode] = chat_for(name).episodes(example([user("q"), turn], tools=TOOLS))
        reply = chat_for(name).parse_reply(episode.completion_ids, episode.prompt_ids, TOOLS)
        assert (reply["content"], reply.get("reasoning_content")) == (
            turn["content"],
            turn.get("reasoning_content"),
        )
        assert functions(reply) == functions(turn)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptoss", '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"count": 1}'),
        ("qwen2_5", '<tool_call>{"arguments": {"count": 1}, "name": "find"}</tool_call>'),
        ("lfm2_2_5", "<|tool_call_start|>[find( count = 1, )]<|tool_call_end|>"),
        ("qwen3_coder", "<tool_call><function=find><parameter=count>1</parameter></function></tool_call>"),
    ],
)
def test_a_call_need_not_be_spelled_just_as_the_template_does(name, text):
    assert functions(parsed(name, text)) == [{"name": "find", "arguments": {"count": 1}}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>{"name": "find", "arguments": {}}'),
        ("qwen2_5", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("qwen2_5", f'<tool_call>{{"name": "find", "arguments": {"[" * 5000}</tool_call>'),
        ("qwen3", '<think>I could write <tool_call>{"name": "find", "arguments": {}}</tool_call>'),
        ("llama3_1", 'As in {"name": "find", "parameters": {}}, for example.'),
        ("lfm2_2_5", "<|tool_call_start|>[find(text=open('x'))]<|tool_call_end|>"),
        ("lfm2_2_5", "Use [find(count=1)]."),
    ],
    ids=range(7),
)
def test_what_is_no_whole_call_is_not_one(name, text):
    assert not functions(parsed(name, text) or {})


@given(st.sampled_from(FAMILIES), st.data())
def test_a_damaged_reply_is_read_or_is_none(name, data):
    turn = assistant("", ("sort", {"items": [1], "exact": True}))
    [episode] = chat_for(name).episodes(example([user("q"), turn], tools=TOOLS))
    ids = episode.completion_ids
    start, end = (data.draw(st.integers(0, len(ids))) for _ in range(2))
    reply = chat_for(name).parse_reply([*ids[:start], *ids[end:]], episode.prompt_ids, TOOLS)
    assert reply is None or isinstance(reply["content"], str)


def test_a_result_repeats_the_id_that_the_model_gave_its_call():
    name = "moves the system text, and takes short ids"
    reply = parsed(name, '[TOOL_CALLS][{"name": "find", "arguments": {}, "id": "abcdefghi"}]', "</s>")
    ids = chat_for(name).after_reply(ChatPrompt("q", "", TOOLS), reply, [{"role": "tool", "content": "R"}])
    assert tokenizer_for(name).decode(ids) == "[RESULT]R abcdefghi[/RESULT]"


def test_a_call_whose_arguments_are_no_object_can_still_be_answered():
    reply = parsed("qwen2_5", '<tool_call>{"name": "find", "arguments": [1]}</tool_call>')
    ids = chat_for("qwen2_5").after_reply(
        ChatPrompt("q", "", TOOLS), reply, [{"role": "tool", "content": "WRONG"}]
    )
    assert "WRONG" in tokenizer_for("qwen2_5").decode(ids)


def test_a_request_as_openais_client_sends_it_gets_the_templates_own_ids():
    call = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": '{"count": 1}'}}
    request = [
        {"role": "developer", "content": "s"},
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "call_1", "content": "R"},
    ]
    plain = [
        {"role": "system", "content": "s"},
        user("q"),
        assistant("", ("find", {"count": 1})),
        request[-1],
    ]
    expected = tokenizer_for("qwen2_5").apply_chat_template(plain, tools=TOOLS, add_generation_prompt=True)
    assert chat_for("qwen2_5").encode([ChatPrompt(request, "A request", TOOLS)]) == [expected["input_ids"]]
