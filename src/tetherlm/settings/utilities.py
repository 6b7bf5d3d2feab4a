"""The settings of the commands that run no model."""

from pydantic import Field

from tetherlm.settings import types
from tetherlm.settings.base import Settings, option
from tetherlm.settings.shared import TokenizingOptions

_FILES = "Files or folders to read. - is standard input."
_STORE = "The corpus store: a folder, or postgresql://user@host/db#name."


class IngestSettings(TokenizingOptions):
    """Stream files, folders, .gz or standard input (-) into a corpus store."""

    positional = "files"
    example = "books/ notes.txt --store store"
    files: types.Paths = Field(default=[], description=_FILES, kw_only=False)  # type: ignore[arg-type]
    # It is required although it follows an optional argument, which mypy's dataclass rules forbid.
    store: types.PathText = Field(description=_STORE, kw_only=False)  # type: ignore[misc]
    append: bool = option(False, "Add to an existing corpus, keeping its token ids.")
    replace: bool = option(False, "Replace an existing corpus.")


class InspectSettings(Settings):
    """Show a corpus's size, vocabulary and samples."""

    positional = "store"
    example = "store --sample 5"
    store: types.PathText = Field(description=_STORE)
    sample: int = option(3, "How many random samples to show.", ge=0)
    verify: bool = option(False, "Read the whole corpus, and check it against its checksums.")


class ReportSettings(Settings):
    """Write one page that shows a run, or overlays several."""

    positional = "runs"
    example = "runs/a runs/b --output compared.html"
    runs: types.Paths = Field(description="The output folders of the runs to show.", min_length=1)
    output: types.OptionalPath = option(
        None, "The file to write. By default report.html, in a single run's folder or else here."
    )


class MergeSettings(Settings):
    """Make a plain model, for serving, of a LoRA adapter or a checkpoint."""

    example = "--model run/model --output-dir merged"
    model: types.PathText = Field(description="The folder of an adapter, run or checkpoint.", kw_only=False)
    output_dir: types.PathText = Field(description="A new folder for the merged model.", kw_only=False)
    save_dtype: types.SaveDtype = option("float32", "The precision of the merged model.")
    trust_remote_code: bool = option(False, "Allow a model's own code to run.")
