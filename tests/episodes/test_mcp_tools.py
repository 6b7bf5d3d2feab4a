import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.episodes.calls import result, tool_set
from tests.episodes.scripted import add, call, play
from tests.runs.made_up import contents
from tests.tiny import byte_tokenizer
from tetherlm.episodes.mcp_tools import read_servers
from tetherlm.errors import InputError

SERVER = str(Path(__file__).with_name("mcp_server.py"))
SECRET = "hunter2-hunter2"


def config(**server):
    return {"mcpServers": {"maths": server}}


def stdio(**env):
    return config(command=sys.executable, args=[SERVER], env={"SERVICE_TOKEN": SECRET, **env})


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen(
            [sys.executable, SERVER, str(listener.fileno())], pass_fds=[listener.fileno()]
        )
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.kill()
        server.wait()


def test_a_run_calls_a_stdio_server_keeps_its_secret_ends_it_and_notices_a_new_schema(tmp_path, capfd):
    calls = call("whoami", "{}") + call("whoami", '{"fail": true}')
    sample, metrics = play(
        tmp_path, [calls, "a"], mcp_config=stdio(ROOT="/data/project"), tools=add, max_completion_length=500
    )
    pid, rest = sample["messages"][1]["content"].split(" ", 1)
    assert (rest, metrics["tool_error_share"]) == ("*** /data/project", 0.5) and not psutil.pid_exists(
        int(pid)
    )
    shown = byte_tokenizer("qwen2_5").decode(sample["prompt_ids"])
    assert '"name": "multiply", "description": "Multiplies."' in shown and '"name": "add"' in shown
    assert "report.html" in (files := contents(tmp_path))
    assert SECRET not in str(files) + str(capfd.readouterr())
    with pytest.raises(InputError, match="content of tools changed"):
        play(
            tmp_path,
            ["a"],
            mcp_config=stdio(DESCRIPTION="Times."),
            tools=add,
            max_completion_length=500,
            max_steps=2,
        )


@pytest.mark.parametrize(("path", "kind"), [("mcp", None), ("sse", "sse")])
def test_an_http_server_gets_its_headers_and_outlives_a_timeout(address, path, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    file = tmp_path / "mcp.json"
    file.write_text(
        json.dumps(config(url=f"{address}/{path}", type=kind, headers={"Authorization": "Bearer ${MINE}"}))
    )
    with tool_set(mcp_config=file) as tools:
        tools.timeout = 0.05
        assert result(tools, "hang") == "{'error': 'Timed out after 0.05 s.'}"
        tools.timeout = 60
        assert result(tools, "multiply", a=2, b=3) == "6"
        assert result(tools, "picture") == "A cat:\n[image]"
        assert "valid integer" in result(tools, "multiply", a="x", b=3)
        assert result(tools, "whoami").endswith(" Bearer *** None")


def test_the_fingerprint_ignores_the_servers_address_and_name(address):
    headers, fingerprints = {"Authorization": f"Bearer {SECRET}"}, set()
    for name in "ab":
        with tool_set(
            mcp_config={"mcpServers": {name: {"url": f"{address}/mcp?{name}", "headers": headers}}}
        ) as tools:
            fingerprints.add(tools.fingerprint)
    assert len(fingerprints) == 1 and None not in fingerprints


def test_a_server_that_refuses_or_does_not_start_is_named_without_its_secret(address, caplog):
    for server in (
        {"url": f"{address}/mcp?k=wrong-secret", "headers": {"Authorization": "Bearer wrong-secret"}},
        {"url": f"{address}/sse?k=wrong-secret", "type": "sse"},
        {"url": f"{address}/mcp", "headers": {"X-Custom": "wrong-secret\n"}},
        {"command": "no-such-program", "env": {"A": "wrong-secret"}},
        {"command": sys.executable, "args": ["-c", "pass"]},
    ):
        with (
            pytest.raises(InputError, match="'maths' did not start or answer") as caught,
            tool_set(mcp_config=config(**server)),
        ):
            pass
        assert "wrong-secret" not in str(caught.value) + caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("no-such.json", "cannot be read.*no-such.json"),
        (json.dumps(stdio())[:-1], "cannot be read"),
        ({"servers": stdio()}, "lists no servers"),
        (config(env={"KEY": SECRET}), "needs either a command or a url"),
        (config(command="x", env={"KEY": [SECRET]}), "wrong at 'maths.env.KEY'"),
        (config(command="${NO_SUCH_VARIABLE}"), "NO_SUCH_VARIABLE, which is not set"),
    ],
)
def test_a_bad_config_is_refused_without_being_quoted(given, message):
    with pytest.raises(InputError, match=message) as caught:
        read_servers(given)
    assert SECRET not in str(caught.value)


def test_a_config_of_another_program_is_read():
    servers = {"on": {"command": "${NO_SUCH_VARIABLE:-x}", "autoApprove": []}, "off": {"disabled": True}}
    assert {name: one.command for name, one in read_servers({"mcpServers": servers}).items()} == {"on": "x"}
