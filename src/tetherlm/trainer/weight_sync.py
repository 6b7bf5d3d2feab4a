"""Gives a vLLM server each step's weights through a folder, and checks that it then runs them."""

import logging
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from tetherlm import files
from tetherlm.errors import RunError
from tetherlm.models.forward.check import probe_episodes
from tetherlm.models.io.saving import save_tensors
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.vllm_client import NAME_PREFIX, ServerNeeds, VllmClient
from tetherlm.rollout.vllm_sampler import VllmSampler
from tetherlm.trainer.loading import ServerSpec

if TYPE_CHECKING:
    from tetherlm.trainer.trainer import Trainer

log = logging.getLogger(__name__)

_PROBES, _PROBE_LENGTH = 8, 8
# Above 1, so that unlikely tokens are drawn, and log-probs from before the temperature stand out.
_PROBE_TEMPERATURE = 1.5
# In nats a token. Several times what rounding gives in each precision.
_LARGEST_GAP = {torch.float32: 0.01, torch.bfloat16: 0.15}


class WeightSync:
    """Every process calls `update`. The first writes the weights and checks the server."""

    def __init__(self, trainer: "Trainer", server: ServerSpec) -> None:
        self._trainer, self._root, self._is_first = trainer, server.folder, trainer.world.rank == 0
        model, workload = trainer.model, trainer.spec.workload
        adapter: Any = None if model.module is model.stock else model.module.active_peft_config
        needs = ServerNeeds(
            model.stock.name_or_path or "MODEL",
            str(model.dtype).removeprefix("torch."),
            trainer.spec.max_length,
            max([adapter.r, *adapter.rank_pattern.values()]) if adapter else 0,
            workload.prompt_length + workload.completion_length,
        )
        self._client = VllmClient(server.url, server.timeout, needs)
        self.sampler = VllmSampler(self._client)
        # A resumed run may reach a step again with other weights, so it must not use the old names.
        self._name = NAME_PREFIX + trainer.world.gather(lambda: secrets.token_hex(4))[0]
        self._sent_step: int | None = None
        self._suspect_gap: float | None = None

    def update(self) -> None:
        """Does nothing if the weights have not changed."""
        trainer, step = self._trainer, self._trainer.optimizer.steps
        if step == self._sent_step:
            return
        folder = self._root / f"{self._name}-{step}"
        for number, tensors in enumerate(self._parts()):
            trainer.world.everywhere(partial(self._write, folder, tensors, number))
        self._client.folder = folder
        episodes = trainer.world.own(lambda: self._load_and_probe() if self._is_first else [])
        scored = trainer.logprobs([episodes] if episodes else [], temperature=_PROBE_TEMPERATURE)
        trainer.world.everywhere(lambda: self._compare(episodes, scored[0]) if episodes else None)
        self._sent_step = step

    def close(self) -> None:
        self._client.cancelled.set()
        if self._is_first:
            self._client.close()
            with suppress(OSError):
                files.remove(self._root)

    def _parts(self) -> Iterator[dict[str, Tensor]]:
        """An adapter at once, or else a layer at a time, so that a sharded model is never gathered whole."""
        model, parts = self._trainer.model, defaultdict[str, list[str]](list)
        if model.module is model.stock:
            # A tied output layer is written too: on a CPU, vLLM would otherwise go on with its old copy.
            for name in model.unsharded.state_dict():
                parts["".join(re.split(r"(\.\d+\.)", name)[:2])].append(name)
        else:
            parts[""] = [name for name, weight in model.unsharded.named_parameters() if weight.requires_grad]
        for names in parts.values():
            yield model.full_tensors(names)

    def _write(self, folder: Path, tensors: dict[str, Tensor], number: int) -> None:
        if not self._is_first:
            return
        module = self._trainer.model.unsharded
        try:
            save_tensors(folder, module, {name: values.cpu() for name, values in tensors.items()})
            for file in folder.glob("model*.safetensors"):
                file.rename(folder / f"part-{number}-{file.name}")
            (folder / "model.safetensors.index.json").unlink(missing_ok=True)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Could not write {folder}: {error}. Check the space there.") from error

    def _load_and_probe(self) -> list[Episode]:
        self._client.load_weights()
        for folder in set(self._root.iterdir()) - {self._client.folder}:
            with suppress(OSError):  # A network disk keeps a file that the server has open.
                files.remove(folder)
        length = min(_PROBE_LENGTH, self._client.needs.least_length // 2)
        probes = probe_episodes(self._trainer.model, [[length, 1]] * _PROBES)
        rollout = self.sampler.begin(SamplingParams(length, (), _PROBE_TEMPERATURE))
        sampled = rollout.complete((one.prompt_ids, sample_key(index)) for index, one in enumerate(probes))
        if any(max(generation.ids) >= self._trainer.spec.source.vocab_size for generation in sampled):
            raise self._client.error("runs another model, with a larger vocabulary.")
        return [generation.episode for generation in sampled]

    def _compare(self, episodes: list[Episode], scored: list[Tensor]) -> None:
        theirs = torch.tensor([value for episode in episodes for value in episode.logprobs or ()])
        gap = (torch.cat(scored).cpu() - theirs).abs().mean().item()
        if not gap <= (largest := _LARGEST_GAP[self._trainer.model.dtype]):
            raise self._client.error(
                f"does not run this run's weights: its log-probs differ from ours by {gap:.2g} a token. "
                "It has another model or dtype, or lacks --logprobs-mode."
            )
        if self._suspect_gap is None:
            self._suspect_gap = max(3 * gap, largest / 10)
        elif gap > self._suspect_gap:  # Rounding may grow as the policy sharpens, so the run goes on.
            self._suspect_gap = math.inf
            log.warning(
                f"The vLLM server's log-probs now differ from ours by {gap:.2g} a token, over three times as "
                "much as at first. If sampler_gap keeps growing, it is not taking all of the weights."
            )
