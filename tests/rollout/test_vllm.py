"""`vllm_server_base_url`, against a stand-in server. `make vllm-check` runs a real one."""

import itertools
import threading

import pytest
import torch

from tests import scenarios
from tests.distributed.together import in_processes
from tests.rollout.vllm_stand_in import Refusal, StandIn
from tests.tiny import END, save_tiny, stock_logps
from tests.tuning import digit_share, logged, tune
from tetherlm.chat.text_codec import TextCodec
from tetherlm.errors import InputError, RunError
from tetherlm.models.io.adapters import Lora
from tetherlm.models.io.loaders import LoadOptions
from tetherlm.models.io.loading import load_for_training
from tetherlm.models.io.source import ModelSource
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampling import SamplingParams, StopStrings
from tetherlm.rollout.vllm_client import ServerNeeds, VllmClient
from tetherlm.rollout.vllm_sampler import VllmSampler
from tetherlm.trainer.trainer import Trainer

KEY = "hunter2-key"
WEIGHTS = pytest.mark.parametrize("lora_r", [0, 2], ids=["all weights", "LoRA"])
SMALL = {"prompts_per_step": 2, "num_generations": 2, "max_completion_length": 4, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=1, tie_word_embeddings=True)


def tune_on(server, model, folder, **options):
    return tune(model, folder, **SMALL | {"vllm_server_base_url": server.url} | options)


def assert_on_policy(folder, steps=3):
    gaps = [row["sampler_gap"] for row in logged(folder)]
    assert len(gaps) == steps and max(gaps) < 1e-4


def at_completion(number, action):
    counter = itertools.count(1)
    return lambda path, _: path == "/v1/completions" and next(counter) == number and action()


def drop(*_):
    raise Refusal


def test_turns_limits_and_stops_are_ours_and_logprobs_are_the_plain_softmaxs(model, tmp_path):
    with StandIn(model) as server:
        client = VllmClient(server.url + "/v1/", 5, ServerNeeds(model, "float32", 64, 0))
        client.folder, seeds = tmp_path, []
        server.before = lambda path, body: path == "/v1/completions" and seeds.append(body["seed"])
        rollout = VllmSampler(client).begin(SamplingParams(12, (), 0.8))
        long, same, other = rollout.complete([([5, 6], 1), ([5, 6], 1), ([5, 6], 2)])
        assert len(long.ids) == 12 and long.ids == same.ids != other.ids
        assert len(set(seeds)) == 6  # Two keys, and three requests for each.

        place = next(index for index, token in enumerate(long.ids) if token > 3 and index)
        stop = long.ids[place]
        strings = StopStrings((server.tokenizer.decode([stop]),), TextCodec(server.tokenizer))
        ended = rollout.submit([5, 6], 1, SamplingParams(20, (stop,), 0.8))
        asked = rollout.submit([5, 6], 1, SamplingParams(12, (), 0.8, stops=strings))
        unseen = rollout.submit([5, 6], 1, SamplingParams(12, (), 0.8, stops=lambda turn: stop in turn))
        rollout.complete([])
        assert ended.ids == asked.ids == unseen.ids == long.ids[: long.ids.index(stop) + 1]
        assert (ended.stop, asked.stop, unseen.stop) == ("end", "asked", "asked")

        rollout.extend(ended, [7, END])
        rollout.complete([])
    assert ended.turn and ended.mask.count(False) == 2
    for one in (long, ended):
        expected = stock_logps(server.start, one.prompt, one.ids, 0.8)[torch.tensor(one.mask)]
        torch.testing.assert_close(torch.tensor(one.logps), expected, atol=1e-4, rtol=0)


@WEIGHTS
def test_the_server_follows_the_weights_through_restarts_and_nothing_is_left(model, tmp_path, lora_r):
    def watch(_):
        assert len(list((tmp_path / "calm" / ".vllm-weights").iterdir())) == 1
        assert len(server.adapters) == bool(lora_r)

    def drop_what_was_under_way(path):
        if path == "/v1/completions" and server.version == "default" and not server.adapters:
            drop()

    with StandIn(model) as server:
        tune_on(server, model, tmp_path / "calm", lora_r=lora_r, callback=watch)
        assert_on_policy(tmp_path / "calm")
        assert not server.adapters and not (tmp_path / "calm" / ".vllm-weights").exists()

        server.restart()
        restart = at_completion(server.calls["/v1/completions"] - 2, server.restart)
        server.before = lambda path, body: restart(path, body) or drop_what_was_under_way(path)
        tune_on(server, model, tmp_path / "restarted", lora_r=lora_r)
    assert "being tried again" in scenarios.record(tmp_path / "restarted")["warnings"][0]
    assert logged(tmp_path / "restarted", "samples") == logged(tmp_path / "calm", "samples")
    scenarios.assert_same_weights(tmp_path / "restarted", tmp_path / "calm")


@WEIGHTS
def test_a_restart_between_two_requests_is_noticed(model, tmp_path, lora_r):
    def restarting(completions):
        server.restart()
        return digit_share(completions)

    with StandIn(model) as server:
        # An evaluation's rewards come between the weights and the next step's rollout.
        held_out = {"eval_prompts": [{"prompt": "a"}], "eval_steps": 1}
        tune_on(server, model, tmp_path, lora_r=lora_r, reward=restarting, max_steps=2, **held_out)
    assert_on_policy(tmp_path, steps=2)


def test_a_server_that_hangs_stops_the_run_which_then_resumes_and_never_shows_its_key(
    model, tmp_path, caplog, monkeypatch
):
    released = threading.Event()

    def hang(_):
        server.before = lambda *_: released.wait() and drop()
        # Only now, so that a slow machine does not time out earlier.
        monkeypatch.setattr(VllmClient, "_timeout", property(lambda _: 0.1, lambda *_: None), raising=False)

    with StandIn(model, key=KEY) as server:
        options = {"vllm_server_base_url": server.url.replace("//", f"//me:{KEY}@"), "lora_r": 2}
        tune_on(server, model, tmp_path / "whole", **options)
        with pytest.raises(RunError, match=r"has failed for 0.1 s.*TimeoutError") as raised:
            tune_on(server, model, tmp_path / "stopped", callback=hang, **options)
        released.set()
        monkeypatch.undo()
        assert "saved up to step 1" in raised.value.__notes__[0] and server.adapters

        server.before = lambda *_: None
        tune_on(server, model, tmp_path / "stopped", **options)
        assert not server.adapters
    scenarios.assert_same_weights(tmp_path / "stopped", tmp_path / "whole")
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert KEY not in f"{raised.value} {caplog.text} {stored}"


def test_the_timeout_bounds_the_retries(model, tmp_path):
    with StandIn(model) as server, pytest.raises(RunError, match=r"has failed for 0.05 s.*vllm serve"):
        server.before = drop
        tune_on(server, model, tmp_path, vllm_server_timeout=0.05)


def test_the_key_may_come_from_the_environment(model, tmp_path, monkeypatch):
    with StandIn(model, key=KEY) as server:
        monkeypatch.setenv("VLLM_API_KEY", "wrong")
        with pytest.raises(RunError, match="Set VLLM_API_KEY"):
            tune_on(server, model, tmp_path / "run", dry_run=True)
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        tune_on(server, model, tmp_path / "run", dry_run=True)
    assert server.calls["/v1/completions"] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lora_r", "flags", "problem"),
    [
        (2, {"routes": False}, "load_lora_adapter with 404"),
        (0, {"routes": False}, "weight_info with 404"),
        (2, {"reads": False}, "must be able to read .*vllm-weights"),
        (0, {"reads": False}, "must be able to read .*vllm-weights"),
        (0, {"processed": False}, "log-probs differ"),
        (0, {"max_model_len": 8}, "takes only 8 tokens"),
        (9, {"seed": 1}, "log-probs differ"),
        (2, {"vocab_size": 90}, "larger vocabulary"),
    ],
)
def test_a_wrong_server_gets_the_command_that_would_work(model, tmp_path, lora_r, flags, problem):
    is_other = {"seed", "vocab_size"} & flags.keys()
    served = save_tiny(tmp_path / "other", num_hidden_layers=1, **flags) if is_other else model
    with (
        StandIn(served, **{} if is_other else flags) as server,
        pytest.raises(RunError, match=problem) as raised,
    ):
        tune_on(server, model, tmp_path / "run", lora_r=lora_r)
    switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if lora_r else "VLLM_SERVER_DEV_MODE"
    lora = {0: "", 2: " --enable-lora --max-lora-rank 8", 9: " --enable-lora --max-lora-rank 16"}[lora_r]
    options = f"--dtype float32 --max-model-len 14 --logprobs-mode processed_logprobs{lora}"
    assert str(raised.value).endswith(f"{switch}=1 vllm serve {model} {options}")


def test_an_update_that_the_server_ignores_is_caught_before_it_is_sampled_from(model, tmp_path):
    def ignore_weights(_):
        server.before = lambda path, body: (
            path == "/collective_rpc" and body["kwargs"].update(weights_path=model)
        )

    with StandIn(model) as server, pytest.raises(RunError, match="log-probs differ"):
        tune_on(server, model, tmp_path, callback=ignore_weights)
    assert_on_policy(tmp_path, steps=1)


def test_a_gap_that_grows_within_the_limit_gets_one_warning(model, tmp_path, monkeypatch):
    add = Generation.add_sampled

    def drift(_):
        monkeypatch.setattr(Generation, "add_sampled", lambda one, token, logp: add(one, token, logp - 0.005))

    with StandIn(model) as server:
        tune_on(server, model, tmp_path, callback=drift)
    [warning] = (text for text in scenarios.record(tmp_path)["warnings"] if "vLLM" in text)
    assert "differ from ours by 0.005 a token" in warning


def test_two_runs_cannot_share_a_servers_weights(model, tmp_path):
    with StandIn(model) as server, pytest.raises(RunError, match="another run's weights"):
        server.before = at_completion(1, lambda: setattr(server, "version", "tetherlm-other-0"))
        tune_on(server, model, tmp_path)


@pytest.mark.parametrize(
    "url", ["", "localhost:8000", f"http://host/?key={KEY}", f"ftp://{KEY}@host", f"http://a:{KEY}/b@host"]
)
def test_a_bad_url_is_refused_unseen(model, tmp_path, url):
    with pytest.raises(InputError, match="not of the form") as raised:
        tune(model, tmp_path, vllm_server_base_url=url)
    assert KEY not in str(raised.value)


def test_four_bits_are_refused(model, tmp_path):
    with StandIn(model) as server, pytest.raises(InputError, match="cannot be used with load_in_4bit"):
        tune_on(server, model, tmp_path, load_in_4bit=True, lora_r=2)


@pytest.mark.parametrize("scenario", ["agent", "own-agent"])
def test_tools_environments_and_agents_are_sampled_in_their_true_context(scenario, tmp_path):
    inputs = scenarios.make_inputs(tmp_path)
    with StandIn(inputs / "agent-model") as server:
        options = {"max_steps": 2, "num_iterations": 1, "eval_prompts": None, "eval_steps": None}
        options |= {"max_staleness": 1, "prompts_per_step": 2}
        scenarios.train(inputs, scenario, tmp_path / "run", vllm_server_base_url=server.url, **options)
    assert_on_policy(tmp_path / "run", steps=2)
    turns = [one for row in logged(tmp_path / "run", "samples") for one in row.get("segments", [row])]
    assert any(not all(one["completion_mask"]) for one in turns)


def test_with_staleness_the_server_samples_during_the_update_and_a_stopped_run_resumes(
    model, tmp_path, monkeypatch
):
    updating, requested, backward = threading.Event(), threading.Event(), Trainer.forward_backward

    def hold_until_the_update(path, body):
        if path == "/v1/completions" and body["temperature"] == 1:  # Not the check's.
            requested.set()
            assert updating.wait(30)

    def meet(_):
        server.before = hold_until_the_update
        monkeypatch.setattr(Trainer, "forward_backward", meeting_backward)

    def meeting_backward(*arguments, **options):
        assert requested.wait(30)
        updating.set()
        return backward(*arguments, **options)

    def fail(_):
        server.before = lambda path, body: path == "/v1/completions" and body["temperature"] == 1 and drop()
        monkeypatch.setattr(Trainer, "forward_backward", lambda *_, **__: 1 / 0)

    with StandIn(model) as server:
        tune_on(server, model, tmp_path / "whole", max_staleness=1, callback=meet)
        assert updating.is_set() and "vLLM" not in str(scenarios.record(tmp_path / "whole")["warnings"])
        with pytest.raises(ZeroDivisionError):  # It does not wait for the rollout.
            tune_on(server, model, tmp_path / "stopped", max_staleness=1, callback=fail)
        monkeypatch.undo()
        server.before = lambda *_: None
        tune_on(server, model, tmp_path / "stopped", max_staleness=1)
    assert_on_policy(tmp_path / "whole")
    scenarios.assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


def test_an_outline_holds_one_layer(tmp_path):
    source = ModelSource(save_tiny(tmp_path, num_hidden_layers=4))
    loaded = load_for_training(
        source, LoadOptions(torch.float32, torch.device("cpu")), Lora(0, 1, None), True, True
    )
    layers = loaded.module.model.layers
    assert len({one.data_ptr() for one in layers.parameters()}) == len(list(layers[0].parameters()))
    torch.testing.assert_close(loaded.masters, dict(source.load(torch.float32).state_dict()))


def _never_gathering(*arguments, **options):
    from tetherlm.trainer.sharded import ShardedModel

    ShardedModel.gathered_weights = None
    tune(*arguments, **options)


def test_sharded_processes_never_gather_the_model_and_equal_one_process(tmp_path):
    model = save_tiny(tmp_path / "model", tie_word_embeddings=True)
    # With one held-out prompt, the second process only keeps the first company in evaluation's KL.
    common = SMALL | {"max_steps": 2, "eval_prompts": [{"prompt": "a"}], "learning_rate": 1e-3}
    with StandIn(model) as server:
        common["vllm_server_base_url"] = server.url
        runs = {2: common | {"lora_r": 2, "max_staleness": 1}, 0: common}
        scripts = [
            (_never_gathering, (model, tmp_path / f"two-{rank}"), runs[rank] | {"shard": True})
            for rank in runs
        ]
        assert in_processes(2, tmp_path, *scripts) == [["finished"] * 2] * 2
        server.restart()
        for rank, options in runs.items():
            tune(model, tmp_path / f"one-{rank}", **options)
            scenarios.assert_equal_to_rounding(tmp_path / f"two-{rank}", tmp_path / f"one-{rank}")
