"""The KL choices compared: exactly on small policies, and by reward against KL on a transformer.

    python -m benchmarks.kl [PART ...] [--text SHAKESPEARE] [--results FOLDER] [--plot FILE]

Needs the dev extra. `ngram`, `lags` and `transformer` need --text, and `precision` downloads a small model.
With --results, each training run's figures are kept there, and a second call does not repeat the run.
"""

import argparse
import json
import logging
import os
import tempfile
from pathlib import Path
from statistics import fmean, stdev

# TRL reports each trainer that is built to the Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

PARTS = ("gradients", "optimum", "ngram", "lags", "transformer", "precision")
SEEDS = (0, 1, 2)


def kept(folder, name, measure, *arguments):
    file = folder / f"{name}.json"
    if file.exists():
        return json.loads(file.read_text())
    result = measure(*arguments)
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(result))
    return result


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def over_seeds(values, digits=2):
    values = list(values)
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" * (len(values) > 1)
    return f"{fmean(values):.{digits}f}{spread}"


def gradients():
    from benchmarks.kl_exact import CHOICES, DISTANCES, gradient_errors

    rows = []
    for distance in DISTANCES:
        for kl in CHOICES:
            divergence, bias, variance = gradient_errors(kl, distance)
            rows.append([f"{divergence:.2f}", f"`{kl}`", f"{bias:.0%}", f"{variance:.1f}"])
    print_table(["KL, nats", "`kl`", "Bias", "Variance"], rows)


def optimum(folder):
    from benchmarks.kl_exact import TRAINERS

    distances = {
        label: [kept(folder, f"optimum-{name}-{seed}", train, seed) for seed in SEEDS]
        for name, (label, train) in TRAINERS.items()
    }
    rows = [[label, over_seeds(values)] for label, values in distances.items()]
    print_table(["Trainer", "Distance from the optimum"], rows)


def transformer(folder, text):
    """Three seeds of each. k3's best beta is chosen on a fourth seed, and on other prompts."""
    from benchmarks.kl_transformer import BETA, K3_BETAS, TUNING_SEED, Task

    task = Task(text, folder / "transformer")

    def runs(kl, beta, seeds=SEEDS):
        return [kept(folder, f"transformer-{kl}-{beta}-{seed}", task.tune, kl, beta, seed) for seed in seeds]

    def with_error(values):
        return f"{fmean(values):.3f} ± {stdev(values) / len(values) ** 0.5:.3f}"

    start = [
        kept(folder, f"transformer-start-{one}", task.measure, task.model, task.held_out, one)
        for one in SEEDS
    ]
    results = {("The start", ""): start}
    results |= {(f"`{kl}`", str(BETA)): runs(kl, BETA) for kl in ("k1-reward", "k3-ratio-loss")}
    tried = {beta: runs("k3-ratio-loss", beta, [TUNING_SEED])[0]["objective"] for beta in K3_BETAS}
    best = max(tried, key=tried.get)
    results["`k3-ratio-loss`, beta tuned", str(best)] = runs("k3-ratio-loss", best)
    print(f"Held-out loss after pretraining: {task.held_out_loss:.3f}. k3's objective by beta: {tried}\n")
    rows = []
    for names, some in results.items():
        figures = (with_error([run[key] for run in some]) for key in ("reward", "kl", "objective"))
        fifths = zip(*(run.get("fifths", []) for run in some), strict=True)
        rows.append([*names, *figures, ", ".join(f"{fmean(one):.3f}" for one in fifths)])
    print_table(
        ["`kl`", "Its beta", "Reward", "KL, nats", f"Reward - {BETA} * KL", "In training, by fifths"], rows
    )


def ngram(folder, text):
    """One seed for each point. TRL, which is slow, runs only at the shortest length and beta 0.05."""
    import tetherlm
    from benchmarks.kl_ngram import BETAS, LENGTHS, Task, tune

    model, rows, panels = tetherlm.pretrain(corpus=text, output_dir=folder / "ngram").model_dir, [], {}
    for length in LENGTHS:
        task, points = Task(model, length), {"k1-reward": [], "k3-ratio-loss": [], "trl": []}
        for beta in BETAS:
            is_main = (length, beta) == (LENGTHS[0], 0.05)
            cells = [kept(folder, f"ngram-optimum-{length}-{beta}", task.optimum, beta)]
            for kl in list(points)[: 3 if is_main else 2]:
                cells.append(kept(folder, f"ngram-{kl}-{length}-{beta}-0", tune, task, kl, beta, 0))
                points[kl].append(cells[-1])
            values = [f"{run['reward'] - beta * run['kl']:.3f}" for run in cells]
            rows.append([str(length), str(beta), *values, *[""] * (not is_main)])
        betas = [0.028 * 1.13**power for power in range(14)]
        frontier = [kept(folder, f"ngram-optimum-{length}-{beta:.4f}", task.optimum, beta) for beta in betas]
        panels[length] = frontier, points
    print_table(
        ["Tokens", "beta", "The optimum", "`k1-reward`", "`k3-ratio-loss`", "TRL's GRPOTrainer"], rows
    )
    return panels


def lags(folder, text):
    """Reward - beta * KL after training on old samples, with no weights and with clipped ratios."""
    import tetherlm
    from benchmarks.kl_ngram import STALE_BETA, STALE_LENGTH, Task, tune_stale

    task = Task(tetherlm.pretrain(corpus=text, output_dir=folder / "ngram").model_dir, STALE_LENGTH)

    def cell(lag, clips):
        runs = [
            kept(folder, f"lag-{lag}-{clips}-{seed}", tune_stale, task, lag, clips, seed) for seed in SEEDS
        ]
        return over_seeds((run["reward"] - STALE_BETA * run["kl"] for run in runs), digits=3)

    best = task.optimum(STALE_BETA)
    print(f"The optimum: {best['reward'] - STALE_BETA * best['kl']:.3f}")
    rows = [
        ["No importance weights", *(cell(lag, False) for lag in (0, 4, 16))],
        ["PPO's clipped ratios", "", *(cell(lag, True) for lag in (4, 16))],
    ]
    print_table(["Update", "Fresh", "4 steps old", "16 steps old"], rows)


def precision(folder):
    """The logged KL at the second step, when the weights have moved once at the default learning rate."""
    import tetherlm
    from benchmarks.step_workloads import REAL_MODEL

    def second_step(dtype):
        with tempfile.TemporaryDirectory() as run:
            prompts = [f"Say something about the number {number}." for number in range(4)]
            options = {"prompts_per_step": 2, "max_completion_length": 32, "log_samples": -1, "dtype": dtype}
            tetherlm.train_grpo(
                model=REAL_MODEL,
                prompts=prompts,
                reward=lambda completion_ids: [sum(ids) % 7 for ids in completion_ids],
                output_dir=run,
                **options,
            )
            samples = map(json.loads, Path(run, "samples.jsonl").read_text().splitlines())
        return [row["logprob"] - row["ref_logprob"] for row in samples if row["step"] == 2]

    sums = {
        dtype: kept(folder, f"precision-{dtype}", second_step, dtype) for dtype in ("float32", "bfloat16")
    }
    print_table(
        ["`dtype`", "Mean k1", "Its deviation between completions"],
        [[dtype, f"{fmean(k1):.4f}", f"{stdev(k1):.4f}"] for dtype, k1 in sums.items()],
    )


def plot(panels, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.3), layout="constrained")
    for axes, (length, (frontier, points)) in zip(
        figure.subplots(1, len(panels)), panels.items(), strict=True
    ):
        widest = 1.15 * max(point["kl"] for some in points.values() for point in some)
        shown = [point for point in frontier if point["kl"] < 2 * widest]
        styles = {"The exact frontier": (shown, "k-"), "k1-reward": (points["k1-reward"], "C0o")}
        styles |= {
            "k3-ratio-loss": (points["k3-ratio-loss"], "C1s"),
            "TRL's GRPOTrainer": (points["trl"], "C3x"),
        }
        for label, (some, style) in styles.items():
            axes.plot(
                [one["kl"] for one in some], [one["reward"] for one in some], style, label=label, alpha=0.8
            )
        axes.set(
            title=f"{length} tokens",
            xlabel="KL, nats a completion",
            ylabel="Reward",
            xlim=(0, widest),
            ylim=(0, None),
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default, all")
    parser.add_argument("--text", type=Path, help="tinyshakespeare, for ngram, lags and transformer")
    parser.add_argument("--results", type=Path, metavar="FOLDER")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="for ngram's plot")
    options = parser.parse_args()
    parts = set(options.parts or PARTS)
    if not parts <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if parts & {"ngram", "lags", "transformer"} and not options.text:
        parser.error("the parts ngram, lags and transformer need --text")
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.results or Path(temporary)
        if "gradients" in parts:
            gradients()
        if "optimum" in parts:
            optimum(folder)
        if "ngram" in parts:
            panels = ngram(folder, options.text)
            if options.plot:
                plot(panels, options.plot)
        if "lags" in parts:
            lags(folder, options.text)
        if "transformer" in parts:
            transformer(folder, options.text)
        if "precision" in parts:
            precision(folder)


if __name__ == "__main__":
    main()
