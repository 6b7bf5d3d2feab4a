"""The HTTP server: `/v1/chat/completions` and `/v1/models`, on a thread of its own."""

import asyncio
import json
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from tetherlm.errors import InputError, TetherError, missing_extra
from tetherlm.server.completion import Completion
from tetherlm.server.request import ApiError, ChatRequest

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response, StreamingResponse
    from starlette.routing import Route
except ImportError:
    raise missing_extra("The chat endpoint", "agents") from None

MAX_BODY_BYTES = 16 * 2**20
_SECONDS_BETWEEN_CHUNKS = 0.05
_WRONG_KEY = "The API key is wrong, or its episode has ended.", "invalid_api_key", 401

Json = dict[str, Any]


class Session(Protocol):
    """All the requests that come with one API key."""

    # Whether a stream gets its text as that is sampled, or all at the end.
    streams_early: bool

    def start(self, request: ChatRequest, is_retry: bool) -> Completion: ...

    def abandon(self, completion: Completion) -> None:
        """The client has gone, without its reply."""


@contextmanager
def serving(name: str, session_for: Callable[[str], Session | None], host: str, port: int) -> Iterator[str]:
    """Yields the base URL of the model `name`. `session_for` gets an API key. Port 0 takes a free one."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
    # Without this, each reply's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        _Endpoint(name, session_for).app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=600,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="tetherlm-server", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}/v1"
    finally:
        server.should_exit = True
        thread.join()


class _Endpoint:
    def __init__(self, name: str, session_for: Callable[[str], Session | None]) -> None:
        self._name, self._session_for = name, session_for
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
        ]
        refused = (ApiError, TetherError, HTTPException, ClientDisconnect, Exception)
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, _error_response))

    async def _models(self, http: Request) -> Response:
        self._session(http)
        model = {"id": self._name, "object": "model", "created": 0, "owned_by": "tetherlm"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _chat(self, http: Request) -> Response:
        session = self._session(http)
        request = ChatRequest.parse(await _read_body(http))
        completion = session.start(request, is_retry=http.headers.get("x-stainless-retry-count", "0") != "0")
        # Until a reply has ended, its text may turn out to be a tool call.
        if not (request.stream and session.streams_early and not completion.tools):
            await _wait_for(completion, http, session)
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._name}
        if request.stream:
            return StreamingResponse(
                _events(head, request, completion, session), media_type="text/event-stream"
            )
        choice = {"index": 0, "message": _message(completion), "finish_reason": completion.finish_reason}
        return JSONResponse(
            head | {"object": "chat.completion", "choices": [choice], "usage": _usage(completion)}
        )

    def _session(self, http: Request) -> Session:
        if session := self._session_for(http.headers.get("authorization", "").partition(" ")[2]):
            return session
        raise ApiError(*_WRONG_KEY)


async def _read_body(http: Request) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(f"The request is over {MAX_BODY_BYTES // 2**20} MiB. Shorten it.", status=413)
    return bytes(body)


async def _wait_for(completion: Completion, http: Request, session: Session) -> None:
    # After the body, all that can be received is the news that the client has gone.
    gone = asyncio.ensure_future(http.receive())
    await asyncio.wait((completion.done, gone), return_when=asyncio.FIRST_COMPLETED)
    if not gone.cancel():
        session.abandon(completion)
        raise ClientDisconnect
    if completion.done.cancelled():
        raise ApiError(*_WRONG_KEY)
    completion.done.result()
    completion.is_delivered = True


async def _events(
    head: Json, request: ChatRequest, completion: Completion, session: Session
) -> AsyncIterator[str]:
    def event(delta: Json | None, finish_reason: str | None = None, **rest: object) -> str:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return (
            f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': choices} | rest)}\n\n"
        )

    def unsent(texts: Json) -> Json:
        delta = {name: rest for name in sent if (rest := (texts.get(name) or "")[sent[name] :])}
        sent.update({name: len(texts[name]) for name in delta})
        return delta

    sent = {"reasoning_content": 0, "content": 0}
    try:
        yield event({"role": "assistant", "content": ""})
        while not (await asyncio.wait([completion.done], timeout=_SECONDS_BETWEEN_CHUNKS))[0]:
            if delta := unsent(completion.settled_text()):
                yield event(delta)
    finally:
        if not completion.done.done():
            session.abandon(completion)
    if error := completion.done.exception():
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
        return
    message = _message(completion)
    calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
    yield event(unsent(message) | ({"tool_calls": calls} if calls else {}))
    yield event({}, completion.finish_reason)
    if request.stream_options and request.stream_options.include_usage:
        yield event(None, usage=_usage(completion))
    yield "data: [DONE]\n\n"


def _message(completion: Completion) -> Json:
    message: Json = {name: value for name, value in completion.message.items() if value}
    if "tool_calls" not in message:
        return {"role": "assistant", "content": ""} | message
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for call in message["tool_calls"]
    ]
    return {"role": "assistant", "content": None} | message | {"tool_calls": calls}


def _usage(completion: Completion) -> Json:
    given, sampled = len(completion.context), len(completion.ids)
    return {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled}


def _as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, HTTPException):
        routes = "This server has only POST /v1/chat/completions and GET /v1/models."
        return ApiError(f"{error.detail}. {routes}", status=error.status_code)
    if isinstance(error, ApiError):
        return error
    return ApiError(str(error), status=400 if isinstance(error, InputError) else 500)


async def _error_response(_: Request, error: Exception) -> Response:
    refusal = _as_api_error(error)
    return JSONResponse(refusal.body, refusal.status)
