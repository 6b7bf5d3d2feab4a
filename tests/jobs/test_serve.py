"""`tetherlm serve`, through the `openai` client."""

from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import save_tiny
from tetherlm.cli.main import main
from tetherlm.errors import InputError
from tetherlm.jobs.serve import serve
from tetherlm.memory.planner import Planner
from tetherlm.rollout.decoder import Decoder
from tetherlm.settings import ServeSettings


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), chat=True, num_hidden_layers=1)


@pytest.fixture(scope="module")
def client(folder):
    url, stop = Future(), Future()
    settings = ServeSettings(model=folder, port=0, api_key="right", max_completion_length=5, device="cpu")
    with ThreadPoolExecutor() as pool:
        server = pool.submit(serve, settings, url.set_result, stop)
        server.add_done_callback(lambda _: url.cancel())
        with openai.OpenAI(base_url=url.result(), api_key="right", max_retries=0) as client:
            yield client
        stop.set_result(None)
    server.result()


def create(client, text, **options):
    return client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": text}], **options
    )


def reply(client, text, **options):
    return create(client, text, **options).choices[0].message.content


def test_each_request_has_its_own_settings_among_others(client, folder):
    greedy = [{"temperature": 0}, {"top_p": 1e-6}, {"top_p": 0}, {"extra_body": {"top_k": 1}}]
    seeded = [{"seed": 1}, {"seed": 2}, {"seed": 1, "temperature": 3}, {"seed": 1}]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda one: reply(client, "why", max_tokens=20, **one), greedy + seeded))
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    given = tokenizer.apply_chat_template(
        [{"role": "user", "content": "why"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    stock = model.generate(given, max_new_tokens=20, do_sample=False)[0, given.shape[1] :]
    assert set(replies[:4]) == {tokenizer.decode(stock, skip_special_tokens=True).strip()}
    assert replies[4] == replies[7] and len(set(replies[4:])) == 3
    assert create(client, "why", temperature=0).usage.completion_tokens == 5


def test_a_stream_adds_up_to_the_whole_reply(client, monkeypatch):
    monkeypatch.setattr("tetherlm.server.app._SECONDS_BETWEEN_CHUNKS", 0)
    options = {"temperature": 0, "max_tokens": 1000}
    pieces = [chunk.choices[0].delta.content or "" for chunk in create(client, "why", stream=True, **options)]
    assert "".join(pieces) == reply(client, "why", **options) and len("".join(pieces)) > 16


def test_it_goes_on_after_a_wrong_key_and_after_memory_ran_short(client):
    with pytest.raises(openai.AuthenticationError):
        reply(client.with_options(api_key="wrong"), "a")
    out_of_memory = mock.patch.object(Decoder, "advance", side_effect=torch.OutOfMemoryError)
    with out_of_memory, pytest.raises(openai.InternalServerError):
        reply(client, "a")
    too_large = mock.patch.object(Planner, "cover", side_effect=InputError("It cannot fit."))
    with too_large, pytest.raises(openai.BadRequestError, match="cannot fit"):
        reply(client, "a")
    assert create(client, "a").usage.completion_tokens


def test_another_host_needs_a_key_and_a_model_needs_a_template(tiny_folder, capsys):
    with pytest.raises(InputError, match="--api-key"):
        ServeSettings.parse({"model": "any", "host": "0.0.0.0"})
    assert main(["serve", "--model", str(tiny_folder), "--port", "0"]) == 2
    assert "no chat template" in capsys.readouterr().err
