"""The manifest lists a corpus's arrays. Writing it commits an ingest."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from tetherlm.errors import InputError, StoreError

FORMAT_VERSION = 1
BLOCK_ITEMS = 16384
CHECKSUM_BYTES = 8


@dataclass
class Manifest:
    generation: str  # Names one set of blocks. Appending keeps it; replacing makes a new one.
    kind: str = ""
    arrays: dict[str, list[int]] = field(default_factory=dict)  # The items that each ingest added.
    fingerprint: str = ""
    documents: int = 0
    terminator: str | None = None
    vocabulary_size: int = 0
    end_id: int | None = None
    unknown_id: int | None = None
    unknown_tokens: int = 0
    record_bytes: int = 0

    def block_count(self, array: str) -> int:
        """Each ingest starts a new block, so that published blocks never change."""
        return sum(-(-items // BLOCK_ITEMS) for items in self.arrays.get(array, []))

    def to_bytes(self) -> bytes:
        fields = {"version": FORMAT_VERSION, **asdict(self)}
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> "Manifest":
        try:
            fields = json.loads(data)
            if fields["version"] > FORMAT_VERSION:
                raise InputError(
                    f"{source} has corpus format {fields['version']}, and this tetherlm reads up to "
                    f"{FORMAT_VERSION}. Upgrade tetherlm."
                )
            if fields.pop("checksum") == _checksum(fields):
                del fields["version"]
                return cls(**fields)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise damaged(f"the manifest of {source}")


def damaged(what: str, how: str = "is damaged") -> StoreError:
    return StoreError(f"{what} {how}. Restore the corpus from a copy, or ingest it again with --replace.")


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
