"""`tetherlm serve`: a model behind an OpenAI-style endpoint."""

import secrets
import sys
from collections.abc import Callable
from concurrent.futures import Future

from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World
from tetherlm.episodes.rollout_loop import RolloutLoop, Steps, Wait
from tetherlm.memory.plan import Workload
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.server.app import serving
from tetherlm.server.completion import ServedModel, check_chat_template
from tetherlm.server.sessions import StatelessSession
from tetherlm.settings import ServeSettings
from tetherlm.trainer.loading import ModelSpec
from tetherlm.trainer.policy import Policy
from tetherlm.trainer.resolve_model import model_source

# Fewer are sampled at once where memory is short.
_MOST_AT_ONCE = 16


def serve(settings: ServeSettings, on_ready: Callable[[str], None], stop: Future[None]) -> None:
    """Gives `on_ready` the base URL, and answers requests until `stop` is done."""
    source = model_source(settings, None)
    chat, length = source.chat_format(settings), settings.max_completion_length
    check_chat_template(chat)
    params = SamplingParams(min(length, source.limit or length), chat.end_ids)
    world, workload = World(choose_device(settings.device, 0)), Workload(1, 1, 1, params.max_length)
    spec = ModelSpec(source, chat, world, workload, source.limit or sys.maxsize, open_ended=True)
    loop = RolloutLoop(lambda _: policy.begin_open_rollout(_MOST_AT_ONCE, _MOST_AT_ONCE, params))
    model = ServedModel(chat, source.limit, source.vocab_size, loop.sample)
    session = StatelessSession(model, params, settings.seed)

    def session_for(key: str) -> StatelessSession | None:
        is_right = secrets.compare_digest(key.encode(), (settings.api_key or key).encode())
        return session if is_right else None

    def until_stopped() -> Steps[None]:
        yield Wait(stop)

    # A port that is taken shows before the model is loaded. Early requests wait for that.
    with (
        serving(source.name, session_for, settings.host, settings.port) as url,
        Policy(spec, settings) as policy,
    ):
        on_ready(url)
        loop.spawn(until_stopped())
        policy.planner.within("rollout", lambda _: loop.run())
