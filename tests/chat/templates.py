"""Every chat template that TRL installs, and some written here, each over a tokenizer of bytes."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tests.tiny import byte_tokenizer
from tetherlm.chat.format import ChatFormat
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.settings import ChatOptions

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
INSTALLED = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_MARKER = re.compile(
    r"<\|[^<>\s{}']+>|<[^<>\s{}']+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?s>|</?assistant>"
)

_LOOP = "{% for m in messages %}"
_JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}"
_ASK = "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"


def _with_calls(calls):
    return (
        _TOOLS
        + _LOOP
        + "<|{{ m.role }}|>{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}<|end|>"
        + _ASK
    )


# Ways of real models that none of TRL's templates has.
WRITTEN = {
    "moves the system text, and takes short ids": (
        "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
        "{% for m in turns %}{% if m.role == 'user' %}"
        "{% if tools and m == (turns | selectattr('role', 'eq', 'user') | list)[-1] %}"
        "{{ tools | tojson }}{% endif %}"
        "[INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
        + _JSON_CALL[:-1]
        + ', "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]</s>'
        "{% elif m.role == 'tool' %}"
        "{% if m.tool_call_id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
        "[RESULT]{{ m.content }} {{ m.tool_call_id }}[/RESULT]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    ),
    "closes a result late": (
        _TOOLS
        + _LOOP
        + "<|{{ m.role }}|>{{ m.content }}{% for c in m.tool_calls %}<call>"
        + _JSON_CALL
        + "</call>"
        "{% endfor %}{% if m.role != 'tool' or not loop.last %}<|end|>{% endif %}" + _ASK
    ),
    "prints a call as a turn of its own": _with_calls(
        "<|end|><|calls|>{% for c in m.tool_calls %}" + _JSON_CALL + "{% endfor %}"
    ),
    "lists calls in one tag": _with_calls(
        "<tool_calls>[\n{% for c in m.tool_calls %}" + _JSON_CALL + "{{ '' if loop.last else ',\n' }}"
        "{% endfor %}\n]</tool_calls>"
    ),
    "opens a call with arrows": _with_calls(
        "{% for c in m.tool_calls %}>>>{{ c.function.name }}\n{{ c.function.arguments | tojson }}{% endfor %}"
    ),
    "joins calls with nothing": _with_calls("{% for c in m.tool_calls %}" + _JSON_CALL + "{% endfor %}"),
    "needs a list of tools": "{{ tools | length }}"
    + _with_calls(_JSON_CALL.join(("{% for c in m.tool_calls %}", "{% endfor %}"))),
    "writes ids, and results inside the turn": (
        _TOOLS + _LOOP + "{% if m.role == 'tool' %}[{{ m.tool_call_id }} {{ m.content }}]{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<|{{ m.role }}|>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<|id|>{{ c.id }}<|name|>{{ c.function.name }}:{{ loop.index }}"
        "{{ c.function.arguments | tojson }}{% endfor %}{{ '<|wait|>' if m.tool_calls else '<|end|>' }}"
        "{% endif %}" + _ASK
    ),
    "always adds a turn of its own": _with_calls("")
    .replace("{% endfor %}", "{% endfor %}<|system|>Be brief.<|end|>")
    .removeprefix(_TOOLS),
    "numbers its calls": (
        "{% set seen = namespace(calls=0) %}"
        + _with_calls(
            "<|act|>[{% for c in m.tool_calls %}{% set seen.calls = seen.calls + 1 %}"
            '{"number": "{{ seen.calls }}", "tool": "{{ c.function.name }}", '
            '"input": {{ c.function.arguments | tojson }}}{{ "" if loop.last else "," }}{% endfor %}]<|done|>'
        )
    ),
}


@cache
def tokenizer_for(name):
    """Its only declared end token is the template's `eos_token`, so all others must be found."""
    text = WRITTEN.get(name) or (FOLDER / f"{name}.jinja").read_text()
    markers = {*_MARKER.findall(text), "<|user|>", "<|assistant|>", "<|tool|>", "<|system|>"}
    return byte_tokenizer(text, markers, end="<|eos|>")


@cache
def chat_for(name):
    tokenizer = tokenizer_for(name)
    return ChatFormat(tokenizer, ChatOptions(), [tokenizer.eos_token_id])


def example(messages, **columns):
    return Prompt(0, "a.jsonl, line 1", messages, {"answer": None, **columns})


def user(text):
    return {"role": "user", "content": text}


def assistant(text="", *calls, **fields):
    tool_calls = [
        {"id": f"id{number:07d}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, **fields} | ({"tool_calls": tool_calls} if calls else {})


def result(text, name="find", number=0):
    return {"role": "tool", "name": name, "tool_call_id": f"id{number:07d}", "content": text}


def schema(name, **types):
    properties = {key: {"type": kind, "description": "Any."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "Acts.", "parameters": parameters}}


TOOLS = [
    schema("find", text="string", count="integer"),
    schema("sort", items="array", where="object", exact="boolean"),
]
