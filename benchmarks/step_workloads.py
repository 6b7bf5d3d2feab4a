"""The workloads of grpo_step.py, and their floor. Most have random weights and prompts of random tokens."""

import json
import math
import random
import re
import time
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END, PAD = 0, 1
BETA = 0.05


@dataclass(frozen=True)
class Shape:
    family: str
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    tied: bool = True
    other_fields: dict = field(default_factory=dict)

    def config(self):
        return AutoConfig.for_model(
            self.family,
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            tie_word_embeddings=self.tied,
            max_position_embeddings=8192,
            eos_token_id=END,
            pad_token_id=PAD,
            bos_token_id=None,
            **self.other_fields,
        )

    @property
    def layer_weights(self) -> float:
        """That multiply each token: of a mixture's experts, only those that it goes to."""
        with torch.device("meta"):
            weights = AutoModelForCausalLM.from_config(self.config()).base_model.named_parameters()
        used = self.other_fields.get("num_experts_per_tok", 1) / self.other_fields.get("num_experts", 1)
        return sum(
            one.numel() * (used if "experts" in name else 1) for name, one in weights if "embed" not in name
        )


SMOLLM2_135M = Shape("llama", 49152, 576, 1536, 30, 9, 3)
QWEN_05B = Shape("qwen2", 151936, 896, 4864, 24, 14, 2)
QWEN_15B = Shape("qwen2", 151936, 1536, 8960, 28, 12, 2)
QWEN_7B = Shape("qwen2", 152064, 3584, 18944, 28, 28, 4, tied=False)
_DELTA_NET = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
HYBRID_150M = Shape("qwen3_5_text", 49152, 576, 1536, 28, 8, 2, other_fields=_DELTA_NET | {"head_dim": 64})
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "head_dim": 64}
EXPERTS_150M = Shape("qwen3_moe", 49152, 576, 1536, 16, 9, 3, other_fields=_EXPERTS)
# Its attention is its own, so it takes the plain path.
BLOOM_135M = Shape("bloom", 49152, 576, 2304, 27, 9, 9)


@dataclass(frozen=True)
class Workload:
    shape: Shape
    device: str
    prompts: int
    # The least and the most random tokens, or the name of a real task for the real model.
    prompt_tokens: tuple[int, int] | str
    new_tokens: int
    # Completions end at random, with this mean length. Otherwise they run to `new_tokens`.
    mean_length: int | None = None
    lora_r: int = 0
    group_size: int = 8
    learning_rate: float = 1e-6
    trl_micro_batches: tuple[int, ...] = (2, 4, 8)
    precision: str | None = None
    gsm8k: Path | None = None
    # With equal rewards and a beta of 0, a step has no update to speak of.
    rollouts_only: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision or ("bfloat16" if self.device == "cuda" else "float32"))

    @property
    def is_real(self) -> bool:
        return isinstance(self.prompt_tokens, str)

    @property
    def needs_gsm8k(self) -> bool:
        return self.prompt_tokens in ("gsm8k", "few-shot")

    def shrunk(self) -> "Workload":
        """For checking the script itself on any machine."""
        if self.is_real:
            return replace(self, prompts=2, new_tokens=4)
        shape = Shape(self.shape.family, 2048, 128, 128, 2, 4, 2, self.shape.tied)
        lengths = (max(2, self.prompt_tokens[0] // 32), self.prompt_tokens[1] // 32)
        return replace(
            self,
            shape=shape,
            device="cpu",
            prompts=2,
            prompt_tokens=lengths,
            new_tokens=self.new_tokens // 16,
            mean_length=self.mean_length and self.mean_length // 16,
        )


WORKLOADS = {
    "cpu": Workload(SMOLLM2_135M, "cpu", 2, (128, 128), 32),
    "cpu-hybrid": Workload(HYBRID_150M, "cpu", 2, (128, 128), 32),
    "cpu-experts": Workload(EXPERTS_150M, "cpu", 2, (128, 128), 32),
    "cpu-plain": Workload(BLOOM_135M, "cpu", 2, (64, 128), 32),
    "sums": Workload(SMOLLM2_135M, "cpu", 6, "sums", 12, learning_rate=2e-5),
    "gsm8k": Workload(SMOLLM2_135M, "cpu", 4, "gsm8k", 128, trl_micro_batches=(8, 16)),
    "few-shot": Workload(SMOLLM2_135M, "cpu", 8, "few-shot", 32, trl_micro_batches=(32,)),
    "gpu": Workload(QWEN_05B, "cuda", 16, (256, 256), 256),
    "gpu-ragged": Workload(QWEN_05B, "cuda", 16, (64, 512), 1024, mean_length=200),
    "gpu-long": Workload(QWEN_05B, "cuda", 4, (4096, 4096), 256),
    "gpu-1.5b": Workload(QWEN_15B, "cuda", 16, (256, 256), 256),
    "gpu-7b-lora": Workload(QWEN_7B, "cuda", 16, (256, 256), 256, lora_r=16),
}


def reward_of(workload: Workload):
    if workload.rollouts_only:
        return _equal
    return _right_and_brief if workload.prompt_tokens == "sums" else _arbitrary


def _equal(completion_ids, **_):
    return [0.0] * len(completion_ids)


def _arbitrary(completion_ids, **_):
    """Costs nothing, and differs within every group."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def _right_and_brief(completions, completion_ids, answer, **_):
    rows = zip(completions, completion_ids, answer, strict=True)
    return [
        float(len(ids) < 12 and re.findall(r"\d+", one[0]["content"])[-1:] == [right])
        for one, ids, right in rows
    ]


def _real_prompts(workload: Workload, count: int) -> list[dict]:
    def asking(question, *before):
        return [*before, {"role": "user", "content": question}]

    if workload.prompt_tokens == "sums":
        pairs = random.Random(0).sample([(a, b) for a in range(1, 13) for b in range(1, 13)], count)
        return [
            {"prompt": asking(f"What is {a}+{b}? Reply with only the number."), "answer": str(a + b)}
            for a, b in pairs
        ]
    with workload.gsm8k.open() as file:
        rows = list(map(json.loads, islice(file, 4 + count)))
    worked = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows[:4])
    system = [{"role": "system", "content": worked}] * (workload.prompt_tokens == "few-shot")
    return [{"prompt": asking(row["question"], *system)} for row in rows[4:]]


def make_prompts(workload: Workload, steps: int) -> list[dict]:
    if workload.is_real:
        return _real_prompts(workload, workload.prompts * steps)
    draw = random.Random(0)
    lengths = [draw.randint(*workload.prompt_tokens) for _ in range(workload.prompts * steps)]
    return [
        {"prompt": " ".join(f"t{draw.randrange(2, workload.shape.vocabulary)}" for _ in range(n))}
        for n in lengths
    ]


def save_model(workload: Workload, folder: Path) -> None:
    make_tokenizer(workload).save_pretrained(folder)
    if workload.is_real:
        AutoModelForCausalLM.from_pretrained(REAL_MODEL).save_pretrained(folder)
        return
    torch.manual_seed(0)
    with torch.device(workload.device):
        model = AutoModelForCausalLM.from_config(workload.shape.config(), dtype=workload.dtype)
    if workload.mean_length:
        _end_at_random(model, 1 / workload.mean_length)
    model.save_pretrained(folder)


def make_tokenizer(workload: Workload) -> PreTrainedTokenizerFast:
    if workload.is_real:
        return AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")
    core = Tokenizer(
        models.WordLevel({f"t{index}": index for index in range(workload.shape.vocabulary)}, "t2")
    )
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=f"t{END}",
        pad_token=f"t{PAD}",
        split_special_tokens=True,
        padding_side="left",
    )


@torch.no_grad()
def _end_at_random(model, chance: float) -> None:
    """A large bias makes the last hidden state nearly constant, so that one weight sets the end's chance."""
    model.model.layers[-1].self_attn.v_proj.bias.fill_(100)
    hidden = model.model(torch.arange(2, 34, device=model.device)[None])[0].float().mean((0, 1))
    others = (model.lm_head.weight.float() @ hidden).logsumexp(0)
    model.lm_head.weight[END] = hidden * (others + math.log(chance / (1 - chance))) / hidden.square().sum()


def machine_limits(workload: Workload) -> tuple[float, float]:
    """The best FLOP/s of a large product, and the best bytes/s of reading memory, measured here."""
    from tetherlm.ops.linear import linear

    size = 8192 if workload.device == "cuda" else 1536
    square = torch.randn(size, size, dtype=workload.dtype, device=workload.device)
    large = torch.ones(2**28 // 4 * (8 if workload.device == "cuda" else 1), device=workload.device)

    def fastest(work) -> float:
        times = []
        for _ in range(8):
            started = time.perf_counter()
            work().flatten()[0].item()
            times.append(time.perf_counter() - started)
        return min(times)

    product = min(fastest(lambda: square @ square.T), fastest(lambda: linear(square, square)))
    return 2 * size**3 / product, large.nbytes / fastest(large.sum)


def floor(
    workload: Workload, flops: float, bandwidth: float, measured: dict | None = None
) -> tuple[float, float]:
    """Seconds of rollout and of update that the matrix products and the weights' reading alone would take.

    Real prompts and completions have the lengths that were `measured`, with each distinct prefix once.
    """
    shape, rows = workload.shape, workload.prompts * workload.group_size
    layer_weights, head = shape.layer_weights, shape.vocabulary * shape.width
    mean = measured["completion_length"] if workload.is_real else workload.mean_length or workload.new_tokens
    if workload.is_real:
        tokenizer = make_tokenizer(workload)
        prompts = [
            tokenizer.apply_chat_template(row["prompt"])["input_ids"] for row in make_prompts(workload, 1)
        ]
        prompt = sum(map(len, prompts)) / len(prompts)
        prompt_tokens = len({tuple(ids[: end + 1]) for ids in prompts for end in range(len(ids))})
    else:
        prompt = sum(workload.prompt_tokens) / 2
        prompt_tokens = workload.prompts * prompt
    longest = min(workload.new_tokens, mean * math.log(rows))
    attention = 2 * shape.layers * shape.width
    of_prompts = 2 * prompt_tokens * (layer_weights + attention * prompt / 2)
    of_completions = 2 * rows * mean * (layer_weights + head + attention * (prompt + mean / 2))
    weights = (layer_weights + head) * workload.dtype.itemsize
    rollout = of_prompts / flops + max(of_completions / flops, longest * weights / bandwidth)
    # Scoring computes equal starts of completions once.
    scored = min(1, (measured["computed_tokens"] - prompt_tokens) / (rows * mean)) if workload.is_real else 1
    # The reference's pass, the policy's, and a backward pass that costs two, or one with frozen weights.
    return rollout, (3 if workload.lora_r else 4) * (of_prompts + scored * of_completions) / flops
