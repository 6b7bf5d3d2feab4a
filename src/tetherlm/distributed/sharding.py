"""Dividing a model's weights among the processes, with torch's FSDP2."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from tetherlm.distributed.world import World

T = TypeVar("T")


class Root(nn.Module):
    """Holds the weights outside the layers. They stay gathered after a call, since the head is used then."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        result = work()
        # FSDP2 warns of a view, whose hook an in-place change would drop.
        return cast(T, result.clone()) if isinstance(result, Tensor) else result


def shard(
    module: nn.Module,
    layers: Sequence[nn.Module],
    world: World,
    dtype: torch.dtype,
    whole: Collection[nn.Parameter],
    prepare: Callable[[nn.Parameter], None],
) -> Root:
    """Computes in `dtype`. `prepare` gives each weight its values just before it is divided.

    The weights in `whole` stay on every process, in their own precision.
    """
    assert world.device_group
    # torch caches by a mesh's ranks and names, and would use an earlier run's group, which is closed.
    mesh = DeviceMesh.from_group(
        world.device_group, world.device.type, mesh_dim_names=(world.device_group.group_name,)
    )
    root = Root(module)
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for unit in (*reversed(layers), root):
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                prepare(weight)
        fully_shard(
            unit,
            mesh=mesh,
            mp_policy=precision,
            reshard_after_forward=unit is not root,
            ignored_params=set(whole),
        )
        assert isinstance(unit, FSDPModule)
        # A step's loss is a sum over the processes, and Gloo has no other reduction.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return root


def local_part(values: Tensor) -> Tensor:
    return values.to_local() if isinstance(values, DTensor) else values


def like(divided: Tensor, local: Tensor) -> Tensor:
    """`local` as this process's part of a tensor that is divided as `divided` is."""
    if not isinstance(divided, DTensor):
        return local
    return DTensor.from_local(
        local, divided.device_mesh, divided.placements, shape=divided.shape, stride=divided.stride()
    )


def part_of(divided: Tensor, whole: Tensor) -> Tensor:
    """This process's part of `whole`, which every process has, if it were divided as `divided` is."""
    if not isinstance(divided, DTensor):
        return whole
    return distribute_tensor(
        whole.detach(), divided.device_mesh, divided.placements, src_data_rank=None
    ).to_local()


def gathered(values: Tensor, dtype: torch.dtype) -> Tensor:
    """All processes call this together."""
    values = values.detach().to(dtype)
    return values.full_tensor() if isinstance(values, DTensor) else values
