"""Tool calls without a model."""

from contextlib import ExitStack, closing, contextmanager

from tetherlm.episodes.tool_calls import run_calls
from tetherlm.episodes.tool_set import ToolSet
from tetherlm.settings.shared import TaskOptions


@contextmanager
def tool_set(**options):
    with ExitStack() as stack:
        yield ToolSet(TaskOptions.parse({"prompts": [], **options}), {}, stack)


def result(tools, name, /, **arguments):
    with closing(tools.new_worker()) as worker:
        return run_calls(tools, [{"name": name, "arguments": arguments}], None, worker).messages[0]["content"]
