"""Backs a range of shared memory with 2 MiB pages, on Linux.

The loader does this for batch buffers that it fills with direct I/O. A read into huge pages is one transfer for the
disk, where ordinary pages would split it into one for every 4 kB.
"""

import contextlib
import ctypes
import mmap

import numpy as np

HUGE_PAGE = 2 << 20  # bytes

# Linux's constants, which Python's mmap module lacks.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # since Linux 6.1; it also works on shared memory, which by default gets no huge pages

# Python's mmap cannot map at a chosen address, so this is C's mmap(address, size, access, flags, descriptor, offset).
_c_mmap = ctypes.CDLL(None).mmap
_c_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_c_mmap.restype = ctypes.c_void_p


def use_huge_pages(descriptor: int, offset: int, size: int) -> None:
    """Ask the kernel for huge pages. If it refuses, the range keeps ordinary pages.

    The pages belong to the file, so they outlast the temporary mapping that is made here.

    Args:
        descriptor: An in-memory file.
        offset: The first byte of a range that holds no data yet. It must be a multiple of `HUGE_PAGE`.
        size: The range's length in bytes, also such a multiple.
    """
    # The kernel wants the range at an aligned address, so reserve a larger region and map the file inside it.
    with mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as region:
        region_address = np.frombuffer(region, np.uint8).ctypes.data
        start = -region_address % HUGE_PAGE
        aligned_address = region_address + start
        access = mmap.PROT_READ | mmap.PROT_WRITE
        mapped_address = _c_mmap(aligned_address, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
        if mapped_address != aligned_address:
            return
        # The kernel only collapses a huge page of which some part exists, so write one zero byte into each.
        region[start : start + size : HUGE_PAGE] = bytes(size // HUGE_PAGE)
        with contextlib.suppress(OSError):
            region.madvise(_MADV_COLLAPSE, start, size)
