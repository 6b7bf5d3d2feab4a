"""Checks each family as a tiny model, and prints the table of docs/models.md: python -m benchmarks.models"""

import logging
import tempfile
from pathlib import Path

from transformers.utils import logging as transformers_logging

from tests.models.families import NAMES, check_family


def main() -> None:
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    print("| Model | `model_type` | Path | Why |\n|---|---|---|---|")
    for family, name in NAMES.items():
        with tempfile.TemporaryDirectory() as folder:
            route = check_family(family, Path(folder))
        print(f"| {name} | `{family}` | {'fast' if route.fast else 'plain'} | {route.plain_reason or ''} |")


if __name__ == "__main__":
    main()
