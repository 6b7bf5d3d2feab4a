"""What the logs say of a step's completions."""

from tetherlm.episodes.runner import RolloutResult
from tetherlm.episodes.trajectory import Group, Trajectory, mean_of, trajectories_of, turn_metrics
from tetherlm.ops.episode import Episode
from tetherlm.training.job import Row


def completion_metrics(groups: list[Group]) -> Row:
    trajectories = trajectories_of(groups)
    return {
        "completion_length": mean_of(one.sampled_count for one in trajectories),
        "truncated_share": mean_of(not one.finished for one in trajectories),
        **turn_metrics(trajectories),
    }


def time_metrics(result: RolloutResult) -> Row:
    phases = {"rollout_seconds": 0.0, "reward_seconds": 0.0} | result.seconds
    return phases | {"waiting_seconds": sum(result.waited.values(), 0.0)}


def logged_samples(groups: list[Group], count: int) -> list[tuple[Group, Trajectory]]:
    """`count` completions (all, for -1), from as many prompts as there are."""
    size = len(groups[0].trajectories) if groups else 0
    places = [(index, place) for place in range(size) for index in range(len(groups))]
    chosen = sorted(places if count < 0 else places[:count])
    return [(groups[index], groups[index].trajectories[place]) for index, place in chosen]


def sample_row(step: int, group: Group, trajectory: Trajectory) -> Row:
    episode = trajectory.episodes[-1]
    row = {
        "step": step,
        "row": group.row,
        "prompt": group.prompt,
        "prompt_ids": list(episode.prompt_ids),
        "completion": trajectory.text,
        "completion_ids": list(episode.completion_ids),
        "finished": trajectory.finished,
    }
    if trajectory.transcript:
        row |= {"completion_mask": list(map(int, episode.mask)), "messages": trajectory.transcript.messages}
    if trajectory.transcript and trajectory.transcript.segments:
        pairs = zip(trajectory.transcript.segments, trajectory.episodes, strict=True)
        row["segments"] = [turns | _ids_of(episode) for turns, episode in pairs]
    return row


def _ids_of(episode: Episode) -> Row:
    ids = {"prompt_ids": list(episode.prompt_ids), "completion_ids": list(episode.completion_ids)}
    return ids | {"completion_mask": list(map(int, episode.mask))}
