"""The usual names of prompt and answer columns. They also tell a table's header from a line of prose."""

# A name in an earlier group wins. Two names of one group are ambiguous.
PROMPT_NAMES = (
    ("prompt",),
    ("prompts", "messages", "conversations", "conversation", "question", "problem", "instruction", "query"),
    ("questions", "input", "inputs", "text"),
)
REPLY_NAMES = ("output", "response", "completion")
ANSWER_NAMES = (
    ("answer",),
    ("ground_truth", "reward_model.ground_truth", "final_answer", "expected_answer", "correct_answer"),
    ("answers", "solution", "target", "targets", "expected", "gold", "label", "reference"),
    REPLY_NAMES,
)
CHOSEN_NAMES = ("chosen", "chosen_response")
REJECTED_NAMES = ("rejected", "rejected_response")
# Columns that reach the chat template beside the prompt.
SYSTEM_NAMES = ("system", "system_prompt")
TOOLS_NAMES = ("tools", "tool_defs", "functions")
CHAT_COLUMN_NAMES = (*SYSTEM_NAMES, *TOOLS_NAMES, "history", "chat_template_kwargs")
ANY_PROMPT_NAME = frozenset(name for group in PROMPT_NAMES for name in group)
ANY_ANSWER_NAME = frozenset(name for group in ANSWER_NAMES for name in group)


def fold(name: str) -> str:
    """One spelling for "Ground Truth", " ground-truth " and "ground_truth"."""
    return "_".join(name.casefold().split()).replace("-", "_")
