"""Continuing one prompt."""

import logging
from contextlib import ExitStack

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.format import ChatFormat, ChatPrompt
from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World
from tetherlm.episodes.checking import PromptLimits
from tetherlm.errors import InputError
from tetherlm.jobs.opening import open_for_use
from tetherlm.memory.plan import EPISODE_BYTES, SAMPLED_TOKEN_BYTES, Plan, Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.sampling import sample_key
from tetherlm.progress import Progress
from tetherlm.readers.messages import Message
from tetherlm.rollout.engine import Engines
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity
from tetherlm.settings import GenerateSettings
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.job import Row

log = logging.getLogger(__name__)

_ROWS = 64
_UNKNOWN_WORDS_NAMED = 20


def generate_one(
    settings: GenerateSettings, tokenizer: PreTrainedTokenizerBase | None, progress: Progress
) -> list[Row]:
    device = choose_device(settings.device)
    source = model_source(settings, tokenizer)
    encoder = source.chat_format(settings)
    prompt = _encode(settings.prompt, encoder, source)
    length = settings.max_completion_length
    if source.limit and "max_completion_length" not in settings.model_fields_set:
        length = max(1, min(length, source.limit - len(prompt)))
    if problem := PromptLimits(source.limit, source.vocab_size, length).problem(prompt):
        raise InputError(problem[0].upper() + problem[1:])

    progress("Generating")
    with ExitStack() as stack:
        ends, count = encoder.end_ids, settings.num_generations
        data = count * (EPISODE_BYTES + length * SAMPLED_TOKEN_BYTES)
        workload = Workload(1, min(_ROWS, count), len(prompt), length, data_bytes=data)
        engines = Engines(
            open_for_use(stack, source, settings, device, workload, len(prompt) + length, compiling=False)
        )
        sampling = SamplingParams(length, ends, settings.temperature, settings.top_k, settings.top_p)
        planner = stack.enter_context(
            Planner(engines.model, (), workload, World(device), settings.memory, None, engines.release)
        )
        starts = [(prompt, sample_key(settings.seed, "generate", place)) for place in range(count)]

        def sample(plan: Plan) -> list[Generation]:
            capacity = Capacity(
                plan.rollout_rows, 1, plan.rollout_rows, len(prompt), len(prompt), plan.packs_weights
            )
            return engines.new(sampling, capacity).complete(starts)

        episodes = planner.within("rollout", sample)
    return [
        {
            "completion": encoder.codec.decode(live.ids),
            "completion_ids": live.ids,
            "finished": live.stop != "length",
            "logprob": sum(live.logps),
        }
        for live in episodes
    ]


def _encode(prompt: str | list[Message], encoder: ChatFormat, source: ModelSource) -> list[int]:
    tokenizer = source.tokenizer
    is_messages = isinstance(prompt, list) and all(isinstance(one, dict) and "role" in one for one in prompt)
    if not (isinstance(prompt, str) or (prompt and is_messages)):
        raise InputError(f"prompt is a {type(prompt).__name__}. Give one text, or one list of messages.")
    if isinstance(prompt, str) and any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.")
    ids = encoder.encode([ChatPrompt(prompt, "The prompt")])[0]
    unknown = getattr(source.config, "unknown_id", None)
    if isinstance(prompt, str) and unknown in ids:
        encoded = tokenizer(prompt, return_offsets_mapping=True)
        spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        words = list(
            dict.fromkeys(repr(prompt[start:end]) for token, (start, end) in spans if token == unknown)
        )
        more = f" and {len(words) - _UNKNOWN_WORDS_NAMED} more" if len(words) > _UNKNOWN_WORDS_NAMED else ""
        log.warning("The model does not know %s%s.", ", ".join(words[:_UNKNOWN_WORDS_NAMED]), more)
    # With no prompt, a text starts as a document does.
    starts = (token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None)
    return ids or list(starts)[:1]
