"""A model's chat template: messages go to it in the spelling that it reads, and their text stays text."""

import json
import logging
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from importlib import resources
from itertools import chain, combinations

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tetherlm.chat import trials
from tetherlm.chat.messages import ChatPrompt, Message, Messages, link_calls, untagged
from tetherlm.chat.text_codec import Guard, TextCodec
from tetherlm.chat.trials import ANSWERING, ASKING, CALL, CALLING, KEY, SAYING, TEXT, VALUE
from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.readers import read_text
from tetherlm.text import first_line

log = logging.getLogger(__name__)

CHATML_TOOLS = "chatml-tools"
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ChatTemplate:
    """`variables` go to the template. One that prints the date gets `today`, which a resumed run repeats."""

    def __init__(
        self, codec: TextCodec, variables: Mapping[str, object] | None = None, today: datetime | None = None
    ) -> None:
        self.codec, self.tokenizer = codec, codec.tokenizer
        self._variables, self._today = dict(variables or {}), today or datetime.now()
        self._has_warned = False
        self._needs: set[str] = set()
        self._knows_developer = bool(re.search("[\"']developer[\"']", str(self.tokenizer.chat_template)))
        self._guarded_wholly = self.guarded = Guard(codec.special_texts)
        self._adopt(("text parts", "empty tools", "empty reasoning"), TEXT, ASKING, SAYING)
        long_id = CALLING | {"tool_calls": [CALL | {"id": "a_long_trial_id"}]}
        self._adopt(("short ids", "text arguments"), VALUE, ASKING, long_id, ANSWERING)
        self.shows_tools = trials.NAME in self.trial(ASKING, tools=True)
        self.shows_calls = VALUE in self.trial(ASKING, CALLING)
        self.shows_parallel_calls = self.trial(ASKING, trials.CALLING_TWICE).count(VALUE) > 1

    def guard_in_own_turns(self, ends: Collection[str]) -> None:
        """A system or assistant turn may hold tags, such as [THINK], but no token that frames a turn."""
        frame = self.trial(ASKING, SAYING, ASKING) + self.trial(ASKING, SAYING)
        own = (*ends, self.tokenizer.eos_token, self.tokenizer.bos_token)
        self.guarded = Guard([text for text in self.codec.special_texts if text in frame or text in own])

    def prepare(self, messages: Messages, location: str) -> Messages:
        """A whole conversation as `render` takes it, or any part of it."""
        return link_calls(messages, location, "short ids" in self._needs)

    def prepare_data(self, messages: Messages, location: str) -> Messages:
        """The same for a conversation from a data set, which may hold calls and results as tagged text."""
        return self.prepare(untagged(messages) if self.shows_calls else messages, location)

    def render(self, messages: Messages, prompt: ChatPrompt, **options: bool) -> str:
        """Text for `TextCodec.encode`. `options` are those of `apply_chat_template`."""
        spelled = [self._spelled(message, prompt.location) for message in messages]
        tools = {"tools": list(prompt.tools)} if prompt.tools or "empty tools" in self._needs else {}
        variables = self._variables | self.guarded({**prompt.variables, **tools})
        try:
            # transformers passes no function to a template, so the dates are written into its text.
            text = self.tokenizer.get_chat_template(
                self._variables.get("chat_template"), variables.get("tools")
            )
            variables["chat_template"] = _DATE.sub(lambda call: repr(self._today.strftime(call[2])), text)
            return self.tokenizer.apply_chat_template(spelled, tokenize=False, **options, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"{prompt.location}: the model's chat template failed: {error}. Check the roles and their "
                "order, --system-prompt and --chat-template-kwargs."
            ) from error

    def trial(self, *messages: Message, tools: bool = False, for_reply: bool = False) -> str:
        """The text of a trial conversation. It is empty if the template refuses that."""
        prompt = ChatPrompt("", "", trials.TOOLS * (tools or any("tool_calls" in one for one in messages)))
        try:
            return self.render(self.prepare(list(messages), ""), prompt, add_generation_prompt=for_reply)
        except InputError:
            return ""

    def _adopt(self, spellings: tuple[str, ...], expected: str, *messages: Message) -> None:
        """Takes the fewest of these spellings with which a trial shows `expected`, and no Python dict."""
        known = self._needs
        for some in chain.from_iterable(combinations(spellings, count) for count in range(3)):
            self._needs = known.union(some)
            if expected in (text := self.trial(*messages)) and f"{{'{KEY}'" not in text:
                return
        self._needs = known

    def _spelled(self, given: Message, location: str) -> Message:
        is_own = given["role"] in ("system", "developer", "assistant")
        message = (self.guarded if is_own else self._guarded_wholly)(given)
        if message != given and not self._has_warned:
            log.warning(
                "%s: a message holds the text of a special token, which stays text. To pass text that is "
                "templated already, give it as a string, with --chat off. Later messages are not named.",
                location,
            )
            self._has_warned = True
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if (reasoning := message.get("reasoning_content", "")) or "empty reasoning" in self._needs:
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning)
        if "text parts" in self._needs:
            message["content"] = [{"type": "text", "text": message["content"]}]
        for call in message.get("tool_calls", ()) if "text arguments" in self._needs else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message


def read_template(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """The template that `chat_template_path` names, for a model with this tokenizer."""
    if name == CHATML_TOOLS:
        text = resources.files("tetherlm.chat").joinpath(f"templates/{name}.jinja").read_text()
        if "<|im_end|>" in tokenizer.get_vocab():
            return text
        if not tokenizer.eos_token:
            raise InputError(
                f"{name} needs a token that ends a turn, and this tokenizer has none. Set its eos_token."
            )
        # A turn must end on a token that the model has.
        return text.replace("'<|im_end|>\\n'", "eos_token + '\\n'")
    fix = f"Give a Jinja file, a model's name or folder, or {CHATML_TOOLS}."
    try:
        path = expand_home(name)
        is_file = path.is_file() or path.suffix in (".jinja", ".j2")
        template = (
            read_text(path)
            if is_file
            else AutoTokenizer.from_pretrained(path if path.is_dir() else name).get_chat_template()
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = first_line(error)
        raise InputError(f"chat_template_path (--chat-template-path) is {name!r}: {reason}. {fix}") from error
    if "messages" not in template:
        raise InputError(
            f"chat_template_path (--chat-template-path) is {name!r}, which uses no messages. {fix}"
        )
    return template
