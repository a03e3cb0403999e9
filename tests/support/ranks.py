"""A script for `accelerate launch` that runs several commands in one process, to import the libraries once.

Its argument is a JSON file with a list of commands, in which "{rank}" is replaced by the rank of the process.
The size of each shard of `distributed_map` is printed to standard error.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from torch.distributed import all_gather_object

from hf_syntax.cli import main
from hf_syntax.utils.distributed import is_distributed_map_enabled


def log_and_gather(object_list, obj, *arguments, **options):
    if is_distributed_map_enabled() and isinstance(obj, list):
        print(f"shard size: {len(obj)} of rank {os.environ['RANK']}", file=sys.stderr)
    all_gather_object(object_list, obj, *arguments, **options)


if __name__ == "__main__":
    with mock.patch("torch.distributed.all_gather_object", log_and_gather):
        for command in json.loads(Path(sys.argv[1]).read_text()):
            if status := main([argument.replace("{rank}", os.environ["RANK"]) for argument in command]):
                sys.exit(status)
