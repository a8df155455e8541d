"""Tunes glibc's allocator for large batches. With another allocator it does nothing."""

_LARGE_BLOCK = 31 * 2**20  # bytes: glibc does not adapt to a block of 32 MiB or more
_M_ARENA_MAX = -8  # of mallopt(3)


def reuse_freed_memory() -> None:
    """Allocate and free one large block, so that the allocator keeps freed batches for reuse.

    glibc gives large blocks back to the system, which must zero them for the next batch. But it
    raises its thresholds to the largest block that has been freed: see M_MMAP_THRESHOLD in
    mallopt(3). The block is never touched, so it costs nothing with any allocator.
    """
    bytes(_LARGE_BLOCK)


def share_freed_memory() -> None:
    """Have all threads allocate from one heap, where the allocator is glibc's.

    Otherwise each keeps what it has freed, and batches can take twice their memory.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
