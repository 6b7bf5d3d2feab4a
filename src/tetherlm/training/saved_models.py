"""The models that a run saves, model/ and best/, each with its card."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from tetherlm.errors import InputError
from tetherlm.report.history import comparable
from tetherlm.report.model_card import training_sections
from tetherlm.trainer.saving import card_of, model_writer, side_files
from tetherlm.trainer.trainer import Trainer
from tetherlm.training import best
from tetherlm.training.inputs import note_saved
from tetherlm.training.job import EvalResult, Row
from tetherlm.training.run import Run

log = logging.getLogger(__name__)

# A card also gives every other setting that is not at its default.
_ALWAYS_SHOWN = (
    "prompts_per_step",
    "num_generations",
    "batch_size",
    "temperature",
    "beta",
    "kl",
    "loss_type",
)


class SavedModels:
    """`best` is the evaluation of the model in best/. A `result` is the run's, as far as it has come."""

    def __init__(self, run: Run, trainer: Trainer) -> None:
        self._run, self._world, self._trainer = run, run.world, trainer
        self.side_files = side_files(trainer)
        self.best: Row | None = None

    def read_best(self) -> None:
        self.best = self._world.gather(lambda: best.stored_best(self._run.folder.path))[0]

    def keep_if_best(self, evaluation: Row, result: Row) -> None:
        if (self._run.settings.eval_steps or self.best) and best.is_better(evaluation, self.best):
            self._save_best(evaluation, result)

    def score_best_again(self, evaluate: Callable[[int], EvalResult]) -> None:
        """It leaves the trainer with the best model's weights."""
        assert self.best
        log.info("Scoring the best model again, since the held-out data or the reward may differ.")
        step, path = self.best["step"], self._run.folder.path
        try:
            self._world.everywhere(partial(best.load_best, path, self._trainer, step))
        except InputError as error:
            raise InputError(f"{error}\nPut {path / best.FOLDER} back as it was, or delete it.") from error
        self._save_best({"step": step, **evaluate(step).row}, {})

    def forget_best(self) -> None:
        """The next evaluation then takes its place."""
        self.best, folder = None, self._run.folder
        self._world.everywhere(lambda: None if folder.read_only else best.forget_evaluation(folder.path))

    def save_final(self, step: int, result: Row) -> None:
        self._save("model", self.card(step, result))

    def card(self, step: int, result: Row) -> str:
        """For the trainer's weights, which are those of `step`."""
        run, before, after = self._run, result.get("before"), result.get("after")
        shown = {*run.settings.changed(), *_ALWAYS_SHOWN} - {"model"}
        settings = {name: value for name, value in run.described_settings.items() if name in shown}
        evaluations = [after] if after and after["step"] == step else []
        if evaluations and before and step and comparable(before, evaluations[0], run.folder.record or {}):
            evaluations.insert(0, before)
        job = f"tetherlm {run.folder.kind}"
        return card_of(
            self._trainer, training_sections(job, step, settings, result.get("metrics"), evaluations)
        )

    def _save_best(self, evaluation: Row, result: Row) -> None:
        card = self.card(evaluation["step"], result | {"after": evaluation})
        self._save("best", card, partial(best.store_evaluation, row=evaluation))
        self.best = evaluation

    def _save(
        self, name: Literal["model", "best"], card: str, add: Callable[[Path], None] = lambda _: None
    ) -> None:
        write_model, folder = model_writer(self._trainer, self.side_files), self._run.folder

        def write(draft: Path) -> None:
            write_model(draft)
            add(draft)

        self._world.everywhere(partial(folder.save_model, write, name, card))
        note_saved(self._trainer.spec.source, folder.path / name)
