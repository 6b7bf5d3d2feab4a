"""The forward-only half of a trainer: a model that samples and scores, within a memory budget."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing, contextmanager
from typing import Self

import torch
from torch import Tensor

from tetherlm.chat.messages import Messages
from tetherlm.errors import InputError
from tetherlm.memory.costs import forward_token_bytes
from tetherlm.memory.plan import Plan, Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
from tetherlm.ops.tree import Ids, common_length
from tetherlm.prompts.examples import ExampleColumns
from tetherlm.prompts.prompt_set import load_prompts
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampler import Rollout, Sampler
from tetherlm.rollout.sampling import SamplingParams, StopStrings
from tetherlm.rollout.scheduler import Capacity
from tetherlm.settings import ColumnOptions, ModelOptions, SampleSettings
from tetherlm.trainer.checks import check_lengths, check_number, checked_groups, encoded_prompts
from tetherlm.trainer.loading import ModelSpec, load_frozen
from tetherlm.trainer.scoring import Groups, Scorer

# Dividing logits by a lower temperature could overflow.
_COLDEST = 1e-12


class Policy:
    """Under torchrun, every process calls `sample` and `logprobs` together, each with its own data.

    The methods after `close` are for jobs. They act in one process, inside `World.gather` and `sampling`.
    """

    def __init__(self, spec: ModelSpec, options: ModelOptions) -> None:
        self._open(spec, options, ExitStack())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def sample(
        self,
        prompts: Iterable[str | Messages | Sequence[int]],
        *,
        num_generations: int = 1,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        stop_strings: Sequence[str] = (),
    ) -> list[list[Episode]]:
        """Samples a group of episodes for each prompt. Each call draws afresh, following the seed.

        Args:
            prompts: Texts, lists of messages or token ids. The first two go through the chat template, if
                the model has one.
            num_generations: The episodes in each group.
            max_completion_length: The most tokens in a completion, with its end token.
            temperature: The softmax's temperature. 0 is greedy.
            stop_strings: The token that completes one of these ends the completion.
        """

        def sample() -> list[list[Episode]]:
            sizes = {"num_generations": num_generations, "max_completion_length": max_completion_length}
            asked = SampleSettings.parse(sizes | {"temperature": temperature, "stop_strings": stop_strings})
            size, length = asked.num_generations, asked.max_completion_length
            stops = StopStrings(tuple(asked.stop_strings), self.chat.codec) if asked.stop_strings else None
            params = SamplingParams(length, self.chat.end_ids, asked.temperature, stops=stops)
            encoded = encoded_prompts(prompts, self.chat, self.spec.source, length)
            repeated = [ids for ids in encoded for _ in range(size)]
            call = self._seed, "sample", self.sample_calls, self.world.rank
            keys = [sample_key(*call, number) for number in range(len(repeated))]
            episodes = [generation.episode for generation in self.complete(repeated, keys, size, params)]
            return [episodes[start : start + size] for start in range(0, len(episodes), size)]

        with self._user_call(), self.sampling():
            groups = self.world.own(sample)
        self.sample_calls += 1
        return groups

    def encode(self, examples: Iterable[object]) -> list[list[Episode]]:
        """A group for each example, with its mask on what `sft` would learn.

        Args:
            examples: Rows in any layout that `sft` reads, such as `{"messages": [...]}` or
                `{"prompt": ..., "completion": ...}`.
        """
        rows = list(examples) if isinstance(examples, Iterator) else examples
        if isinstance(rows, list | tuple) and not rows:
            return []
        loaded = load_prompts(
            rows, ColumnOptions(), accept=lambda some: [True] * len(some), columns=ExampleColumns
        )
        with closing(loaded):
            if isinstance(rows, Sized) and not isinstance(rows, str) and len(loaded) < len(rows):
                raise InputError("Some examples have a false label, so they have no group. Leave those out.")
            return [self.chat.episodes(example) or [] for example in loaded]

    def decode(self, episode: Episode) -> str:
        """The text of an episode's completion, without special tokens.

        Args:
            episode: One episode of a group.
        """
        if not isinstance(episode, Episode):
            raise InputError(f"decode was given a {type(episode).__name__}. Give one episode of a group.")
        return self.chat.codec.decode(episode.completion_ids)

    def logprobs(
        self, groups: Groups, *, reference: bool = False, temperature: float = 1.0
    ) -> list[list[Tensor]]:
        """For each episode of each group, the float32 log-prob of each marked token, with no gradient.

        Args:
            groups: Lists of episodes.
            reference: Score with the reference model, not with the one that is trained.
            temperature: The softmax's temperature. Give the one that the episodes were sampled at.
        """

        def score(plan: Plan) -> list[list[Tensor]]:
            return Scorer(self.model, self.reference, groups, temperature, plan).logprobs(reference)

        with self._user_call():
            source = self._reference_source() if reference else self.spec.source
            groups = self._planned(groups, source, temperature)
            return self.world.own(lambda: self.planner.within("update", score))

    def close(self) -> None:
        """Frees the memory. A model that you loaded yourself is then a stock model again."""
        self._stack.close()
        kept = {name: vars(self)[name] for name in ("chat", "tokenizer", "_stack")}
        vars(self).clear()
        vars(self).update(kept)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Rollouts go inside this, where a sharded model is gathered. Every process enters it."""
        with self.model.gathered_weights():
            try:
                yield
            finally:
                if self.planner.machine.shards:
                    self.sampler.release()  # CUDA graphs hold the gathered weights' addresses.

    def begin_rollout(
        self, prompts: Sequence[Ids], group_size: int, params: SamplingParams, episodes: int = 0
    ) -> Rollout:
        """A rollout with room for these prompts, one an episode. Call it inside `planner.within`.

        If more prompts are to follow, it makes room for `episodes` in all.
        """
        planner, counts, shared = self.planner, Counter(prompts).values(), _shared_length(prompts)
        to_follow = max(0, episodes - len(prompts))
        group_size = min(group_size, max(counts) + to_follow)
        groups = sum(-(-count // group_size) for count in (*counts, to_follow))

        def grow(prompt_length: int, length: int) -> Capacity:
            self._cover(Workload(groups, group_size, prompt_length, length, shared))
            return self._capacity(planner.cache_slots(groups, group_size), group_size, length)

        longest = max(map(len, prompts))
        capacity = grow(longest, params.max_length)
        # With graphs the cache is kept for later rollouts, so it must hold any prompt.
        if not self.model.route.graphs:
            capacity = capacity._replace(prompt_length=longest)
        return self.sampler.begin(params, capacity, grow)

    def begin_open_rollout(self, conversations: int, group_size: int, params: SamplingParams) -> Rollout:
        """A rollout for requests that are not known yet. It needs an open-ended `spec`."""
        planner = self.planner

        def grow(prompt_length: int, length: int) -> Capacity:
            # Doubling keeps new caches rare. A slot also holds what a conversation adds to its first prompt.
            room = min(1 << (prompt_length - 1).bit_length(), self.spec.source.limit or sys.maxsize)
            self._cover(Workload(conversations, 1, room, room + length))
            slots = planner.cache_slots(conversations, 1)
            return self._capacity(slots, group_size, planner.workload.completion_length)

        return self.sampler.begin(params, grow(1, params.max_length), grow)

    def complete(
        self, prompts: Sequence[Ids], keys: Sequence[int], group_size: int, params: SamplingParams
    ) -> list[Generation]:
        """One turn for each prompt, with the random numbers that its key gives."""

        def attempt(_: Plan) -> list[Generation]:
            return self.begin_rollout(prompts, group_size, params).complete(zip(prompts, keys, strict=True))

        return self.planner.within("rollout", attempt) if prompts else []

    def exact_kl(self, episodes: Sequence[Episode], temperature: float) -> float:
        """The KL to the reference over the whole vocabulary, summed over every marked position."""
        policy, singles = self.model if self.spec.server else self._whole, [[one] for one in episodes]

        def summed(plan: Plan) -> float:
            kls = Scorer(policy, self.reference, singles, temperature, plan, exact_kl=True).logprobs()
            return torch.cat([kl for (kl,) in kls]).clamp(min=0).double().sum().item()

        return self.planner.within("update", summed) if episodes else 0.0

    def _open(self, spec: ModelSpec, options: ModelOptions, stack: ExitStack) -> None:
        self.spec, self.world, self.chat, self.tokenizer = spec, spec.world, spec.chat, spec.source.tokenizer
        self._stack, self._seed = stack, options.seed
        self.sample_calls = 0
        self.reference: LanguageModel | None = None
        with self._closed_on_failure():
            self._load(options)

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _load(self, options: ModelOptions) -> None:
        self._load_reference(options)
        self._plan_memory(load_frozen(self._stack, self.spec, options), options)

    def _load_reference(self, options: ModelOptions) -> None:
        spec, self._reference_token = self.spec, 0
        if spec.reference:
            scoring = spec.workload._replace(samples=False, exact_kl=False)
            own = spec._replace(source=spec.reference, workload=scoring, compiles=False)
            self.reference = load_frozen(self._stack, own, options, spec.reference_in_4bit)
            self._reference_token = forward_token_bytes(self.reference, scoring)

    def _plan_memory(
        self, model: LanguageModel, options: ModelOptions, trained: Iterable[str] = (), shards: bool = False
    ) -> None:
        # With sharding, the model that is trained is replaced, and the whole one only samples.
        self.model = self._whole = model
        self.sampler: Sampler = Engine(model)
        self._stack.callback(self.sampler.release)
        spec, budget = self.spec, getattr(options, "memory", None)
        self.planner = self._stack.enter_context(
            Planner(
                model,
                list(trained),
                spec.workload,
                self.world,
                budget,
                spec.stored_plan,
                self.sampler.release,
                shards,
                self._reference_token,
                outline=shards and spec.server is not None,
            )
        )

    def _reference_source(self) -> ModelSource:
        if self.reference is None:
            raise InputError("This trainer keeps no reference model. Make it without reference=False.")
        return self.spec.reference or self.spec.source

    def _planned(
        self,
        groups: Groups,
        source: ModelSource,
        temperature: float,
        accumulates: bool = False,
        exact_kl: bool = False,
    ) -> Groups:
        """The groups, checked, with memory planned for scoring them."""

        def check_and_plan() -> Groups:
            check_number("temperature", temperature, least=_COLDEST)
            checked = checked_groups(groups, source)
            if exact_kl:
                check_lengths(checked, self._reference_source())
            if episodes := [episode for group in checked for episode in group]:
                prompts = [episode.prompt_ids for episode in episodes]
                prompt_length = max(map(len, prompts))
                rest = max(episode.branch.length for episode in episodes) + 1 - prompt_length
                sizes = len(checked), max(map(len, checked)), prompt_length, rest, _shared_length(prompts)
                self._cover(Workload(*sizes, samples=False, accumulates=accumulates, exact_kl=exact_kl))
            return checked

        return self.world.own(check_and_plan)

    def _capacity(self, cache_slots: tuple[int, int], group_size: int, completion_length: int) -> Capacity:
        (slots, prompt_slots), planner = cache_slots, self.planner
        lengths = planner.workload.prompt_length, planner.forward_tokens, completion_length
        return Capacity(slots, prompt_slots, min(group_size, slots), *lengths)

    def _cover(self, needed: Workload) -> None:
        planned = self.planner.workload
        if self.spec.open_ended:
            exact_kl = needed.exact_kl or planned.exact_kl
            self.planner.cover(needed._replace(keeps_reference=planned.keeps_reference, exact_kl=exact_kl))
        elif planned.samples or self.spec.server:
            # A job knows its sizes beforehand, but for the prompts that an environment makes.
            self.planner.cover(planned._replace(prompt_length=needed.prompt_length))

    @contextmanager
    def _user_call(self) -> Iterator[None]:
        """The precision, and where gradients are needed, are ours to set, whatever the caller has set."""
        if not hasattr(self, "model"):
            raise InputError("This trainer is closed. Use it inside its `with` block, or make a new one.")
        with torch.inference_mode(False), torch.autocast(self.world.device.type, enabled=False):
            yield


def _shared_length(prompts: Sequence[Ids]) -> int:
    """The tokens that all of them begin with."""
    return common_length(min(prompts), max(prompts))
