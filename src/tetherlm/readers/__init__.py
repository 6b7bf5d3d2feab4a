"""Reads users' files and Python objects as streams of text or of records."""

from tetherlm.readers.config import read_text, read_toml
from tetherlm.readers.inputs import InputFile, open_input
from tetherlm.readers.objects import python_records
from tetherlm.readers.paths import expand_paths

__all__ = ["InputFile", "expand_paths", "open_input", "python_records", "read_text", "read_toml"]
