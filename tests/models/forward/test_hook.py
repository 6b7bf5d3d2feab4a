"""Our attention belongs to one call. Another thread that uses the model meanwhile finds it stock."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.models.comparing import PROMPTS, assert_samples_as_stock, assert_scores_as_stock, routed
from tests.tiny import HYBRID, tiny_model
from tetherlm.models.forward.route import Route
from tetherlm.ops.native.backend import CPU

PATHS = {
    "fast": (lambda: tiny_model(), {}),
    "kernels": (lambda: tiny_model(), {"kernels": CPU}),
    "recurrent": (lambda: tiny_model("qwen3_5_text", **HYBRID), {}),
    "plain": (lambda: tiny_model(), {"route": Route("a test asked for it")}),
}


@torch.no_grad()
def logits_and_tokens(module):
    ids = torch.tensor(PROMPTS[:1])
    return module(ids).logits, module.generate(ids)


@pytest.mark.parametrize("path", PATHS)
def test_another_thread_gets_the_stock_model_in_the_middle_of_our_passes(path):
    make, options = PATHS[path]
    module = make()
    module.generation_config.update(max_new_tokens=2, repetition_penalty=3.0)
    expected, seen, ours = logits_and_tokens(module), [], threading.current_thread()
    model = routed(module, **options)

    def interrupt(*_):
        if threading.current_thread() is ours:
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(logits_and_tokens, module).result())

    with module.model.embed_tokens.register_forward_hook(interrupt):
        assert_samples_as_stock(model, PROMPTS[:1], size=2, length=3)
        assert_scores_as_stock(model)
    assert seen
    torch.testing.assert_close(seen, [expected] * len(seen))


def test_a_users_own_compiled_model_still_has_one_graph():
    module, ids = tiny_model("gpt2"), torch.tensor(PROMPTS[:1])
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, module(ids).logits)
