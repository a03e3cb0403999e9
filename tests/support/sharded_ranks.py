"""A script for `accelerate launch` that runs commands like `ranks.py`, with FSDP on CPU processes too.

accelerate selects FSDP only on accelerators. This script overrides that choice and provides a CPU mesh.
Everything else, from the launcher's configuration to `Trainer`'s checkpoints, is the code that GPUs run.
"""

import runpy
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

initialize_state = AcceleratorState.__init__


def initialize_state_with_fsdp(state, *arguments, fsdp_plugin=None, **options):
    initialize_state(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin and state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)


def shard_on_cpu(module, mesh=None, **options):
    return fully_shard(module, mesh=init_device_mesh("cpu", (get_world_size(),)), **options)


@contextmanager
def enable_cpu_fsdp():
    with (
        mock.patch.object(AcceleratorState, "__init__", initialize_state_with_fsdp),
        mock.patch.object(torch.distributed.fsdp, "fully_shard", shard_on_cpu),
    ):
        yield


if __name__ == "__main__":
    with enable_cpu_fsdp():
        runpy.run_path(str(Path(__file__).with_name("ranks.py")), run_name="__main__")
