"""The cards that the stand-ins can be. The figures are from NVIDIA's tables of compute capabilities."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch

CUDA = torch.device("cuda", 0)


class Card(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    # The most that one block may use.
    shared_kib: int

    def answers(self):
        """Replacements for the functions of `torch.cuda` that describe or select a device."""
        major, minor = divmod(self.capability, 10)
        properties = SimpleNamespace(
            name=self.name,
            major=major,
            minor=minor,
            multi_processor_count=self.multiprocessors,
            shared_memory_per_block_optin=self.shared_kib * 1024,
            shared_memory_per_multiprocessor=self.shared_kib * 1024,
            regs_per_multiprocessor=2**16,
            max_threads_per_multi_processor=1536,
            max_threads_per_block=1024,
            warp_size=32,
            total_memory=2**34,
            L2_cache_size=2**25,
            memory_clock_rate=2 * 10**6,
            memory_bus_width=4096,
            gcnArchName="",
        )
        return {
            "get_device_properties": lambda *_: properties,
            "get_device_capability": lambda *_, **__: (major, minor),
            "get_device_name": lambda *_: self.name,
            "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
            "current_device": lambda: 0,
            "set_device": lambda _: None,
            "device_of": nullcontext,
            "synchronize": lambda *_: None,
            "_lazy_init": lambda: None,
        }


CARDS = {
    card.capability: card
    for card in (
        Card("T4", 75, 40, 64),
        Card("A100", 80, 108, 163),
        Card("RTX 3090", 86, 82, 99),
        Card("RTX 4090", 89, 128, 99),
        Card("H100", 90, 132, 227),
        Card("RTX 5090", 120, 170, 99),
    )
}
