"""Process-wide performance settings. Only the command applies them, never the library.

`scripts/benchmark process-tuning` measures each one that is applied to every command.
"""

import atexit
import ctypes
import gc
import os
import platform
import sys
from functools import cache
from types import ModuleType

import wrapt

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@cache
def defer_garbage_collection() -> None:
    """Collect rarely. Imports and beam search allocate millions of small objects, and almost no cycles."""
    gc.set_threshold(50_000)
    gc.disable()
    wrapt.register_post_import_hook(_resume_garbage_collection, "transformers.modeling_utils")
    atexit.register(gc.unfreeze)  # triton would report frozen objects as leaked.


def reduce_page_faults() -> None:
    """Avoid a page fault for every 4 kB of each large tensor on a CPU."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then requests transparent huge pages.
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed blocks, instead of returning them to the kernel after every forward pass.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def skip_finalization() -> None:
    """As the last exit handler, end the process before Python frees the objects of the imported libraries."""
    sys.stdout.flush()
    os._exit(0)


def limit_kernel_cache() -> None:
    """Bound memory for large batches of varying shapes. Call this before the first matrix product.

    oneDNN and PyTorch each cache 1,024 kernels, one per shape. These small, long-lived allocations lie
    between the activations, and fragment the heap until it is several times the size of the tensors.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def _resume_garbage_collection(_: ModuleType) -> None:
    gc.freeze()  # Full collections then skip the objects that the imports created.
    gc.enable()
