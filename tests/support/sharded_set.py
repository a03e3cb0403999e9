"""A script for two ranks that shards a tiny SET, and saves the loss and gradients of unequal batches."""

import random
import sys
from datetime import timedelta

import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_syntax.models.set import packing
from tests.support.set_models import VARIANTS, collate_rows, make_tiny_set, sample_document, sample_tree

PASS_LENGTH = 40
CONFIG_OVERRIDES = VARIANTS["set in segments"]
RANK_ROWS = [
    [sample_document(random.Random(seed), 6) for seed in range(2)],
    [sample_tree(random.Random(0), depth=1)],
]
_COLLECTIVE_TIMEOUT = timedelta(seconds=30)

if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
    rank, mesh = torch.distributed.get_rank(), init_device_mesh("cpu", (2,))
    packing.MAX_PASS_LENGTHS["cpu"] = PASS_LENGTH
    model = make_tiny_set(**CONFIG_OVERRIDES)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    target_count = sum(len(row) - 1 for rows in RANK_ROWS for row in rows)
    loss = model(**collate_rows(model, RANK_ROWS[rank]), num_items_in_batch=target_count).loss
    (2 * loss).backward()  # FSDP averages the gradients of the ranks.
    results = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    results["loss"] = loss.detach()
    torch.distributed.all_reduce(results["loss"])
    if rank == 0:
        save_file(results, sys.argv[1])
    torch.distributed.destroy_process_group()
