"""A real MCP server: on standard input and output, or over HTTP on the listening socket that it is given."""

import asyncio
import os
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool(description=os.environ.get("DESCRIPTION", "Multiplies."))
def multiply(a: int, b: int) -> int:
    return a * b


@server.tool()
def whoami(ctx: Context, fail: bool = False) -> str:
    """Gives its credentials away."""
    secret = os.environ.get("SERVICE_TOKEN") or ctx.headers["authorization"]
    text = f"{os.getpid()} {secret} {os.environ.get('ROOT')}"
    if fail:
        raise ToolError(text)
    return text


@server.tool()
def picture() -> list:
    """Returns text and an image."""
    return ["A cat:", Image(data=b"png", format="png")]


@server.tool()
async def hang() -> str:
    """Never answers."""
    await asyncio.Event().wait()


async def app(scope, receive, send):
    if scope["type"] == "http" and dict(scope["headers"]).get(b"authorization") != b"Bearer hunter2-hunter2":
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})
    else:
        await (streamable if scope.get("path", "/mcp") == "/mcp" else sse)(scope, receive, send)


if sys.argv[1:]:
    streamable, sse = server.streamable_http_app(), server.sse_app()
    uvicorn.run(app, fd=int(sys.argv[1]), log_level="critical")
else:
    server.run()
