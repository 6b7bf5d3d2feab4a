"""The parts of trial conversations, which show how a chat template writes each part of a turn."""

from tetherlm.chat.messages import Message

QUESTION, TEXT, THOUGHT, RESULT = "trial_question", "trial_text", "trial_thought", "trial_result"
NAME, KEY, VALUE, NUMBER_KEY, NUMBER = "trial_tool", "trial_key", "trial_value", "trial_number", 271828
_PROPERTIES = {
    KEY: {"type": "string", "description": "Text."},
    NUMBER_KEY: {"type": "integer", "description": "A number."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [KEY]}
TOOLS = [
    {"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}
]
CALL = {"name": NAME, "arguments": {KEY: VALUE, NUMBER_KEY: NUMBER}}

ASKING: Message = {"role": "user", "content": QUESTION}
SAYING: Message = {"role": "assistant", "content": TEXT}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CALLING_TWICE: Message = CALLING | {"tool_calls": [CALL, CALL]}
ANSWERING: Message = {"role": "tool", "content": RESULT}


def with_value(call: Message, value: str) -> Message:
    """The call with one argument in place of its own, so that it can be found in a template's text."""
    return call | {"function": {"name": call.get("function", call)["name"], "arguments": {KEY: value}}}
