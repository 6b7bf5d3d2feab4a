"""How options are declared and checked.

Declare an option with `option(default, help)`. A required or positional one takes pydantic's `Field`
instead, since type checkers read only its arguments.
"""

import difflib
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from tetherlm.errors import InputError
from tetherlm.settings.trl_names import advice_on
from tetherlm.text import excerpt

# The headings of --help, in order.
Topic = Literal[
    "Model", "Data", "Chat template", "Rewards", "Sampling", "Tools and environments", "KL penalty", "Loss",
    "Training", "Optimizer", "LoRA", "Evaluation", "Checkpoints and logs", "Output", "Options",
]  # fmt: skip

_ADDRESS = re.compile(
    r"\s*(postgres(ql)?(\+\w+)?:/|[\w+]+://[^\s/]*:\S*@|(host|dbname|user)\s*=.*password\s*=)", re.I
)
_MAY_HOLD_AN_ADDRESS = {
    *("store", "files", "corpus", "prompts", "eval_prompts", "examples", "eval_examples"),
    *("vllm_server_base_url", "prompt"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(
    default: Any, help: str, *, resumable: bool = False, topic: Topic | None = None, **limits: Any
) -> Any:
    """A `resumable` option may change when a run resumes. Without a `topic`, it has that of its class."""
    return Field(
        default, description=help, json_schema_extra={"resumable": resumable, "topic": topic}, **limits
    )


def _refuse_misplaced_addresses(values: Mapping[str, object]) -> None:
    """Any other message, or a folder's name, would show the password."""
    for name, value in values.items():
        given = value if isinstance(value, list | tuple) else [value]
        if name not in _MAY_HOLD_AN_ADDRESS and any(
            _ADDRESS.match(one) for one in given if isinstance(one, str)
        ):
            raise InputError(
                f"{name} ({flag(name)}) is the address of a server, which it cannot take. A corpus store "
                "goes after --store, --corpus, --prompts or --examples."
            )


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())
    topic: ClassVar[str] = "Options"
    # For the command line: the option that needs no flag, and the arguments of a typical command.
    positional: ClassVar[str] = ""
    example: ClassVar[str] = ""
    # A command needs one option of each of these groups. The first is the usual one.
    needs_one_of: ClassVar[tuple[tuple[str, ...], ...]] = ()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise an `InputError` that names the setting, its value and the fix."""
        cls.refuse_unknown(values)
        _refuse_misplaced_addresses(values)
        try:
            return cls(**values)
        except ValidationError as error:
            problems = error.errors()
        if missing := [str(problem["loc"][0]) for problem in problems if problem["type"] == "missing"]:
            lines = [
                f"{name} ({flag(name)}) is required. {cls.model_fields[name].description}" for name in missing
            ]
            raise InputError("\n".join(lines))
        problem = problems[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise InputError(reason)
        name = str(problem["loc"][0])
        raise InputError(
            f"{name} ({flag(name)}) is {excerpt(problem['input'], 200)}: {reason[0].lower()}{reason[1:]}."
        )

    @classmethod
    def refuse_unknown(cls, values: Mapping[str, Any]) -> None:
        def advice(name: str) -> str:
            close = difflib.get_close_matches(name.lower(), cls.model_fields, n=1, cutoff=0.65)
            guess = f"Did you mean {close[0]!r}?" if close else "--help lists the settings."
            return advice_on(name, set(cls.model_fields)) or guess

        lines = [f"{excerpt(name)}. {advice(name)}" for name in values if name not in cls.model_fields]
        if lines:
            raise InputError(
                "\n  ".join(["Unknown settings:", *lines]) if lines[1:] else f"Unknown setting {lines[0]}"
            )

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_value_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        has_truth_value = any(
            isinstance(one, bool) for one in (value if isinstance(value, list | tuple) else [value])
        )
        if has_truth_value and re.search(r"\b(int|float)\b", str(annotation)):
            raise ValueError("give a number")
        return value

    def with_defaults(self, **defaults: object) -> Self:
        """With these values for the settings that were left as None."""
        return self.model_copy(
            update={name: one for name, one in defaults.items() if getattr(self, name) is None}
        )

    def changed(self) -> dict[str, object]:
        """The settings that shape the result, where they are not at their defaults."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in self
            if value != fields[name].default and not self.trait(name, "resumable")
        }

    @classmethod
    def trait(cls, name: str, trait: str) -> Any:
        traits = cls.model_fields[name].json_schema_extra
        return traits.get(trait) if isinstance(traits, dict) else None

    @classmethod
    def topic_of(cls, name: str) -> str:
        """The option's own topic, or else that of the first class to declare it."""
        bases = (base for base in reversed(cls.__mro__) if issubclass(base, Settings))
        return cls.trait(name, "topic") or next(base.topic for base in bases if name in base.model_fields)
