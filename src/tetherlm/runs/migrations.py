"""Converts what earlier releases stored as it is read, so that no other code knows their formats."""

from pathlib import Path
from typing import Any

from tetherlm.errors import InputError

Stored = dict[str, Any]

# Runs of checkpoint version 1 did not record these parts of a model's identity.
_NOT_RECORDED = ["the model's", "the reference's", "the tokenizer's", "the special tokens"]


def migrate_record(record: Stored) -> Stored:
    """From run.json of version 1, or from a checkpoint's copy of it."""
    if "identity" not in record:
        return record
    identity = dict(record["identity"])
    # The first release loaded every model by its causal class, and its checkpoints name the weights so.
    unchecked = [] if "first_release" in identity else list(_NOT_RECORDED)
    identity["causal_class"] = identity.pop("first_release", True)
    # Python objects and environments' classes were hashed by their bytecode, which is not computed any more.
    for name in ("reward", "tools", "advantage_function"):
        labels = identity.get(name) or []
        labels = [labels] if isinstance(labels, str) else labels
        has_classes = name == "tools" and identity.get("environment_factory")
        if has_classes or any(label.startswith(("python:", "environment:")) for label in labels):
            unchecked.append(f"{name}_fingerprint")
    # With `old_rows`, jobs/migrations.py reads the data as that release did.
    return record | {"identity": identity | {"unchecked": unchecked, "old_rows": True}}


def migrate_manifest(manifest: Stored) -> Stored:
    """From checkpoint.json of version 1 or 2, whose reused rollout had one episode for each trajectory."""
    if manifest["format_version"] > 2:
        return manifest
    carry = manifest["state"].get("carry", {})
    if groups := carry.get("rollout"):
        samples = [sample for group in groups for sample in group["samples"]]
        carry["entropy"] = sum(one["entropy"] for one in samples) / sum(len(one["logps"]) for one in samples)
        carry["rollout"] = list(map(_migrate_group, groups))
    return manifest | {"run": migrate_record(manifest.get("run", {}))}


def migrate_start(start: Stored) -> Stored:
    """From start.json of checkpoint version 2."""
    return {"causal_class" if name == "first_release" else name: start[name] for name in start}


def start_from_run(checkpoint: Path, settings: Stored | None) -> tuple[Stored, Path | None]:
    """A checkpoint of version 1 has only weights, so the rest comes from its run's `settings` and model."""
    model = checkpoint.parent.parent / "model"
    is_new = settings and settings["model"] == "ngram"
    if not settings or (is_new and not model.is_dir()):
        raise InputError(
            f"{checkpoint} is in an older format, which needs its run around it. Resume the run first."
        )
    return settings | {
        "model": None if is_new else settings["model"],
        "causal_class": True,
    }, model if is_new else None


def _migrate_group(group: Stored) -> Stored:
    def trajectory(sample: Stored) -> Stored:
        episode = {
            "prompt_ids": sample.get("prompt_ids") or group["prompt_ids"],
            "completion_ids": sample["ids"],
            "mask": sample.get("mask"),
            "logprobs": sample["sampler_logps"],
        }
        same = "text", "finished", "reward", "rewards", "extras", "centred_reward", "weight", "advantage"
        return {name: sample[name] for name in same} | {
            "episodes": [episode],
            "transcript": sample.get("exchange"),
            "logprobs": sample["logps"],
            "ref_logprobs": sample["ref_logps"],
        }

    return {
        "row": group["row"],
        "prompt": group["prompt"],
        "trajectories": list(map(trajectory, group["samples"])),
    }
