"""Where a text marks its final answer: in `\\boxed{}`, or after `####`."""

import re

_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\boxed +(?P<unbraced>-?\d+)|\\[\\{}]|[{}]")
# What stands between the boxes of one answer, as in "$\boxed{1}$ or $\boxed{2}$".
_JOINER = re.compile(r"(?:[ $]|\\[()]|\\text\{|\})*(?:,|,? ?(?:and|or))(?:[ $}]|\\[()])*")


def last_box(text: str) -> str | None:
    """The last closed box that is not empty. Boxes joined by "and", "or" or a comma are one list."""
    values: list[str] = []
    last_end = 0
    for start, end, value in _boxes(text):
        values = [*values, value] if _JOINER.fullmatch(text, last_end, start) else [value]
        last_end = end
    return ", ".join(dict.fromkeys(values)) or None


def marked_answer(solution: str) -> str | None:
    """What follows a worked solution's last `####`, or its last box, or None if it has neither."""
    _, hashes, ending = solution.rpartition("####")
    return last_box(ending) or (ending if hashes else None)


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each box, in the order in which they close."""
    boxes = []
    opened: list[re.Match[str]] = []
    for brace in _BRACES.finditer(text):
        if brace["unbraced"]:
            boxes.append((*brace.span(), brace["unbraced"]))
        elif brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            if opening["box"] and (value := text[opening.end() : brace.start()].strip()):
                boxes.append((opening.start(), brace.end(), value.replace("\\boxed", "")))
    return boxes
