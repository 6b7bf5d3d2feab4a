"""`ChatFormat`: all that turns conversations into token ids, and sampled ids into messages."""

import logging
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedTokenizerBase

from tetherlm.chat import trials
from tetherlm.chat.checks import ContentCheck
from tetherlm.chat.messages import (
    SYSTEM_ROLES,
    ChatPrompt,
    Message,
    Messages,
    Schemas,
    earlier_messages,
    is_unfinished,
    read_tools,
)
from tetherlm.chat.replies import ReplyParser
from tetherlm.chat.sft_encoder import SftEncoder
from tetherlm.chat.template import CHATML_TOOLS, ChatTemplate
from tetherlm.chat.text_codec import TextCodec
from tetherlm.chat.turns import TurnFormat
from tetherlm.errors import InputError
from tetherlm.ops.episode import Episode
from tetherlm.ops.tree import common_length
from tetherlm.readers.messages import as_list, parse_json, read_messages, without_nulls
from tetherlm.readers.names import CHAT_COLUMN_NAMES, fold
from tetherlm.settings import ChatOptions, flag

log = logging.getLogger(__name__)

_TOOLS_FIX = f"Pass --chat-template-path {CHATML_TOOLS}, and teach the model that format with `tetherlm sft`."


class DataRow(Protocol):
    """A row of a user's data. Errors about it start with `location`."""

    @property
    def prompt(self) -> str | Messages: ...
    @property
    def columns(self) -> Mapping[str, Any]: ...
    @property
    def location(self) -> str: ...


class Rendered(NamedTuple):
    """A prompt's text, and the ids that it must open with."""

    text: str
    opening: list[int]


class ChatFormat:
    """How one model's conversations are written, which is worked out from its chat template alone.

    Args:
        tokenizer: The model's, with or without a chat template.
        options: Whether to use the template, and what to give it.
        end_ids: The end tokens that the model declares. `self.end_ids` adds the template's `turn_end_ids`.
        today: The date for a template that prints one.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: ChatOptions,
        end_ids: Collection[int] = (),
        today: datetime | None = None,
    ) -> None:
        self.codec, self._options = TextCodec(tokenizer), options
        self._bos = tokenizer.bos_token or ""
        self._has_template = options.chat != "off" and bool(tokenizer.chat_template)
        self._why_no_template = (
            "chat is 'off'" if options.chat == "off" else "this model has no chat template"
        )
        if options.chat == "on":
            self._require_template("--chat on needs a chat template")
        for name in ("system_prompt", "chat_template_kwargs"):
            if getattr(options, name):
                self._require_template(f"{flag(name)} needs a chat template")
        # The columns that reach the template, and whether a row is refused if some of its text is lost.
        self.column_names, self.checks_content = list(CHAT_COLUMN_NAMES), True
        self._has_named_columns = False
        self.turn_end_ids: list[int] = []
        if self._has_template:
            self._template = ChatTemplate(self.codec, options.chat_template_kwargs, today)
            self._turns = TurnFormat(self._template, end_ids)
            self._check, self.turn_end_ids = ContentCheck(self._turns), sorted(self._turns.own_end_ids)
        self.shows_tools = self._has_template and self._template.shows_tools
        self.end_ids = tuple(sorted({*end_ids, *self.turn_end_ids}))

    def prompt_of(self, row: DataRow, schemas: Schemas = ()) -> ChatPrompt:
        """The row's prompt with what its other columns add to it. The model is also shown `schemas`."""
        # A column that was chosen as the answer must not be shown.
        shown = {
            fold(name): value for name, value in row.columns.items() if value != row.columns.get("answer")
        }
        columns = {name: shown[name] for name in self.column_names if shown.get(name)}
        messages = as_list(row.prompt or "")
        earlier = earlier_messages(messages, columns, row.location)
        first = (earlier or messages)[0]["content"]
        if earlier and not self._has_named_columns:
            log.info("The model sees the system or history column. Rename it if it means something else.")
            self._has_named_columns = True
        # A row's schema stands for the function of the same name, since that is what production shows.
        by_name = {
            tool["function"]["name"]: tool for tool in (*schemas, *read_tools(columns, first, row.location))
        }
        variables = parse_json(without_nulls(columns.get("chat_template_kwargs", {})), row.location)
        if not isinstance(variables, dict):
            raise InputError(f'{row.location}: write chat_template_kwargs as an object: {{"name": value}}.')
        return ChatPrompt(row.prompt, row.location, list(by_name.values()), variables, earlier)

    def encode(self, prompts: Sequence[ChatPrompt]) -> list[list[int]]:
        """The ids after which the model replies. An empty text gives only BOS, if the tokenizer adds one."""
        return self.encode_rendered([self.render(prompt) for prompt in prompts])

    def encode_rendered(self, rendered: Sequence[Rendered]) -> list[list[int]]:
        encoded = self.codec.encode([one.text for one in rendered])
        pairs = zip(encoded, rendered, strict=True)
        return [ids if ids[: len(opening)] == opening else opening + ids for ids, (_, opening) in pairs]

    def render(self, prompt: ChatPrompt) -> Rendered:
        """Messages may be in OpenAI's form. A final assistant turn with no calls is continued."""
        if prompt.prompt == []:
            raise InputError(f"{prompt.location}: there are no messages. Give at least one.")
        if isinstance(prompt.prompt, list):
            prompt = prompt._replace(prompt=read_messages(prompt.prompt, prompt.location))
        messages = self.as_messages(prompt)
        if messages is None:
            assert isinstance(prompt.prompt, str)
            return Rendered(prompt.prompt, self._opening if self._text_needs_opening else [])
        messages = self._template.prepare_data(messages, prompt.location)
        continues = prompt.may_continue and is_unfinished(messages)
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        text = self._template.render(messages, prompt, **options)
        if self.checks_content:
            self._check.require_shown(messages, prompt)
        return Rendered(text, [])

    def as_messages(self, prompt: ChatPrompt) -> Messages | None:
        """The conversation that the template is given, or None for text that is used as it is."""
        given, system_prompt = prompt.prompt, self._options.system_prompt
        if isinstance(given, str) and (not self._has_template or self._is_templated(given)):
            additions = {
                "--system-prompt": system_prompt,
                "tools": prompt.tools,
                "a system or history column": prompt.earlier,
            }
            for name in filter(additions.get, additions):
                self._require_template(
                    f"{prompt.location}: the model can only be shown {name} by a chat template"
                )
                raise InputError(
                    f"{prompt.location}: the prompt is already in the chat format, so {name} cannot be "
                    "added to it. Drop that, or give the prompt as plain text or messages."
                )
            return None
        self._require_template(f"{prompt.location}: the prompt is a list of messages")
        if prompt.tools and not self.shows_tools:
            raise InputError(f"{prompt.location}: this model's chat template cannot show tools. {_TOOLS_FIX}")
        messages = as_list(given)
        own = int(messages[0]["role"] in SYSTEM_ROLES)
        messages = [*messages[:own], *prompt.earlier, *messages[own:]]
        if system_prompt and messages[0]["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": system_prompt}, *messages]
        return messages

    def episodes(self, example: DataRow, limit: int | None = None, raw: bool = False) -> list[Episode] | None:
        """What `sft` learns from an example, or None if it is surely over `limit` tokens.

        Args:
            example: Its `answer` column is what is learned, as text or messages. With None there, every
                assistant turn of the prompt is, or all of it if it is text.
            limit: Lets a long example be given up early. The caller still checks the episodes' lengths.
            raw: The prompt and the answer are two parts of one text, which skips the chat template.
        """
        prompt, answer = self.prompt_of(example), example.columns["answer"]
        is_text = isinstance(example.prompt, str) and (raw or answer is None)
        if raw and (self._options.system_prompt or self._options.chat == "on"):
            raise InputError(
                f"{example.location}: the prompt is only the start of a text, so no chat template or system "
                "prompt can be added to it. Give it a column of its own, or drop --chat and --system-prompt."
            )
        if is_text and (prompt.earlier or prompt.tools):
            raise InputError(
                f"{example.location}: the text is learned as it is, so a system, history or tools column "
                "cannot be added to it. Put that into the text, or give the example as messages."
            )
        messages = None if is_text else self.as_messages(prompt)
        if messages is None:
            episodes = self._text_episodes(prompt, answer, limit)
        else:
            encoder = SftEncoder(self._turns, self._check if self.checks_content else None)
            episodes = encoder.episodes(messages, answer, prompt, limit)
        unknown = self.codec.tokenizer.unk_token_id
        is_checked = self.checks_content and unknown is not None and unknown not in self.end_ids
        if is_checked and any(unknown in one.sampled_ids for one in episodes or ()):
            raise InputError(
                f"{example.location}: the model's vocabulary lacks some of this text, so it would learn to "
                "write its unknown token there. Change that text, or use another model."
            )
        return episodes

    @cached_property
    def closing_ids(self) -> tuple[int, ...]:
        """What the template writes after the end token of a conversation's last reply, often a newline."""
        return tuple(self.codec.encode([self._turns.closing])[0][1:])

    def check_multi_turn(self, with_tools: bool, with_replies: bool) -> None:
        """Refuses a template that cannot carry tools' calls and results, or a user's further replies."""
        self._require_template("Tools and user_reply need a chat template")
        if with_tools and not self.shows_tools:
            raise InputError(f"This model's chat template cannot show tools. {_TOOLS_FIX}")
        prompt = ChatPrompt(trials.QUESTION, "A trial conversation", trials.TOOLS)
        for role, reply in [("tool", trials.CALLING)] * with_tools + [("user", trials.SAYING)] * with_replies:
            message = {"role": role, "content": trials.RESULT}
            if trials.RESULT not in self._turns.after_reply([], reply, [message], prompt):
                raise InputError(
                    f"This model's chat template cannot show a {role} message after a reply. {_TOOLS_FIX}"
                )
        if with_tools and not self._parser.reads_calls:
            raise InputError(
                "This model's chat template does not show how calls are written in a way that can be read "
                f"back, and its tokenizer has no response_template. Give it one, or: {_TOOLS_FIX}"
            )

    def parse_reply(self, ids: Sequence[int], context: Sequence[int], tools: Schemas = ()) -> Message | None:
        """A sampled turn as a message, with any `reasoning_content` and `tool_calls`. None if malformed.

        Args:
            ids: The turn, with its end token if it has one.
            context: The ids before the turn, whose last few may have opened its reasoning.
            tools: The schemas that the model was shown. With none, a call is left as text.
        """
        return self._parser.parse(ids, context, tools)

    def after_reply(self, prompt: ChatPrompt, reply: Message, messages: Messages) -> list[int]:
        """The ids between a reply's end token and the next reply. No earlier turn is rendered again.

        Args:
            prompt: The conversation's start. Its system text and variables may change how a reply opens.
            reply: The turn that has just ended, as `parse_reply` gave it.
            messages: The results of its calls, or the user's next turn.
        """
        system = [first for first in (self.as_messages(prompt) or [])[:1] if first["role"] in SYSTEM_ROLES]
        messages = read_messages(messages, prompt.location)
        # The end token is encoded too, so that what follows is tokenized as in the middle of a text.
        return self.codec.encode([self._turns.after_reply(system, reply, messages, prompt)])[0][1:]

    def _text_episodes(
        self, prompt: ChatPrompt, answer: str | Messages | None, limit: int | None
    ) -> list[Episode] | None:
        assert isinstance(prompt.prompt, str)
        if isinstance(answer, list):
            raise InputError(
                f"{prompt.location}: the answer is a list of messages, but the prompt does not go through a "
                f"chat template. Give both as text, or pass --chat-template-path {CHATML_TOOLS}."
            )
        tokenizer, text = self.codec.tokenizer, prompt.prompt + (answer or "")
        if not self.end_ids:
            raise InputError("This model has no token that ends a text. Set its tokenizer's eos_token.")
        if limit and self.codec.surely_exceeds(text, limit):
            return None
        if text.rstrip().endswith(tuple(tokenizer.convert_ids_to_tokens(list(self.end_ids)))):
            text = text.rstrip()
        texts = ("" if answer is None else prompt.prompt, text)
        context, ids = self.encode_rendered([Rendered(one, self._opening) for one in texts])
        start = max(1, common_length(context, ids))
        if len(ids) <= start or ids[-1] not in self.end_ids:
            ids.append(self.end_ids[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id)
        return [Episode(ids[:start], ids[start:])]

    def _require_template(self, need: str) -> None:
        if not self._has_template:
            raise InputError(
                f"{need}, but {self._why_no_template}. Pass --chat-template-path {CHATML_TOOLS} with --chat "
                "auto, or use plain text, which --prompt-template can build from several columns."
            )

    def _is_templated(self, text: str) -> bool:
        """Only such text holds the template's ending, as far as the reply's turn, or starts with BOS."""
        marker = "\n".join(self._turns.generation_prompt.strip().split("\n")[:2])
        looks_so = bool(marker and marker in text) or bool(self._bos and text.startswith(self._bos))
        return looks_so and self._options.chat == "auto"

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self._turns)

    @cached_property
    def _text_needs_opening(self) -> bool:
        return not self._has_template or self._template.trial(trials.ASKING).startswith(self._bos)

    @cached_property
    def _opening(self) -> list[int]:
        """The ids that the tokenizer puts before a text. Any that it puts after would end the prompt."""
        encoded = self.codec.tokenizer("placeholder", return_special_tokens_mask=True)
        added = encoded["special_tokens_mask"]
        return encoded["input_ids"][: added.index(0)] if 0 in added else []
