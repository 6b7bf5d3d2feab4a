"""The tools of the servers in an `{"mcpServers": ...}` config, which no message may quote."""

import json
import math
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from tetherlm.errors import InputError, missing_extra
from tetherlm.files import expand_home
from tetherlm.rewards.failure import mask_secrets, mask_values, secrets_in
from tetherlm.text import excerpt, shorten

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from mcp import Client, Tool

_FORM = 'Write {"mcpServers": {"NAME": {"command": ..., "args": [...]}}}, or "url" in place of "command".'
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
# A server that npx or uvx starts may first have to be downloaded.
_START_SECONDS = 120.0


class Server(BaseModel):
    """Keys that only other programs read, such as `autoApprove`, are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = Field({}, repr=False)
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = Field({}, repr=False)

    @property
    def secrets(self) -> list[str]:
        authorization = [value for name, value in self.headers.items() if name.lower() == "authorization"]
        return secrets_in(self.env | self.headers) + [value.rpartition(" ")[2] for value in authorization]

    def masked(self, error: str) -> str:
        """An error may lose anything that could be secret, whereas a result must stay usable."""
        values = [*self.secrets, *self.env.values(), *self.headers.values(), self.url or ""]
        return mask_secrets(mask_values(error, values))


class McpTool(NamedTuple):
    schema: dict[str, Any]
    call: Callable[..., str]


def read_servers(config: object) -> dict[str, Server]:
    """`config` is a file's path, JSON text or a dict. `${NAME}` in it is an environment variable."""
    if config is None:
        return {}
    try:
        if isinstance(config, str):
            config = json.loads(config if "{" in config else expand_home(config).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"mcp_config (--mcp-config) cannot be read: {error}. {_FORM}") from None
    entries = config.get("mcpServers") if isinstance(config, Mapping) else None
    if not entries or not isinstance(entries, Mapping):
        raise InputError(f"mcp_config (--mcp-config) lists no servers. {_FORM}")
    servers = {}
    for name, entry in entries.items():
        if isinstance(entry, Mapping) and entry.get("disabled"):
            continue
        try:
            servers[name] = server = Server.model_validate(_expanded(entry))
        except ValidationError as error:
            where, problem = ".".join(map(str, [name, *error.errors()[0]["loc"]])), error.errors()[0]["msg"]
            raise InputError(f"mcp_config (--mcp-config) is wrong at {excerpt(where)}: {problem}.") from None
        if bool(server.command) == bool(server.url):
            raise InputError(f"The MCP server {excerpt(name)} needs either a command or a url. {_FORM}")
    return servers


def connect(servers: Mapping[str, Server], timeout: float, stack: ExitStack) -> list[McpTool]:
    """Starts or connects to each server, until `stack` closes. All episodes share the connection."""
    if not servers:
        return []
    try:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client  # noqa: F401 (Versions before 2 lack it.)
    except ImportError:
        raise missing_extra("mcp_config", "mcp") from None
    # The connections get an event loop of their own, which no user's code can block.
    portal, tools = stack.enter_context(start_blocking_portal()), []
    for name, server in servers.items():
        connection = portal.wrap_async_context_manager(_connection(server))
        try:
            client, listed = connection.__enter__()
        except Exception as error:
            raise InputError(
                f"The MCP server {excerpt(name)} did not start or answer: "
                f"{shorten(server.masked(_cause(error)), 300)}. Check its entry in mcp_config."
            ) from None
        stack.callback(_disconnect, connection)
        if not listed:
            raise InputError(f"The MCP server {excerpt(name)} has no tools. Remove it from mcp_config.")
        # Sorted, since some servers list them in another order at each start.
        for tool in sorted(listed, key=lambda tool: tool.name):
            schema = {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.input_schema,
            }
            call = partial(_call, portal, client, server, tool.name, timeout)
            tools.append(McpTool({"type": "function", "function": schema}, call))
    return tools


@asynccontextmanager
async def _connection(server: Server) -> AsyncIterator[tuple["Client", list["Tool"]]]:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if not server.url:
            parameters = StdioServerParameters(**server.model_dump(include={"command", "args", "env", "cwd"}))
            transport = stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)
        elif server.type == "sse":
            transport = sse_client(
                server.url, server.headers, sse_read_timeout=math.inf, max_sse_event_size=None
            )
        else:
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
            transport = streamable_http_client(
                server.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        client = await stack.enter_async_context(Client(transport, read_timeout_seconds=_START_SECONDS))
        pages = [await client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor))
        yield client, [tool for page in pages for tool in page.tools]


def _disconnect(connection: AbstractContextManager[object]) -> None:
    with suppress(Exception):  # The calls have already reported a connection that broke.
        connection.__exit__(None, None, None)


def _call(
    portal: "BlockingPortal",
    client: "Client",
    server: Server,
    name: str,
    timeout: float,
    /,
    **arguments: object,
) -> str:
    """Returns the result's text. A part that is no text, such as an image, is only named."""
    try:
        # The caller reports a timeout. This later one tells the server to give up.
        result = portal.call(client.call_tool, name, arguments, timeout + 1)
    except Exception as error:
        raise RuntimeError(server.masked(_cause(error))) from None
    parts = [getattr(getattr(part, "resource", part), "text", f"[{part.type}]") for part in result.content]
    if not parts and result.structured_content is not None:
        parts = [json.dumps(result.structured_content, ensure_ascii=False)]
    if result.is_error:
        raise RuntimeError(server.masked("\n".join(parts)))
    return mask_values("\n".join(parts), server.secrets)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") or type(error).__name__


def _expanded(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(item) for item in value]
    return _VARIABLE.sub(_variable, os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _variable(match: re.Match[str]) -> str:
    if (value := os.environ.get(match[1], match[2])) is None:
        raise InputError(f"mcp_config (--mcp-config) uses the variable {match[1]}, which is not set. Set it.")
    return value
