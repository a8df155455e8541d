"""Tunes glibc's allocator for large batches. With another allocator it does nothing."""

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def reuse_freed_memory() -> None:
    """Have the memory of a freed batch serve the next one, whichever thread makes that.

    Otherwise large blocks go back to the system, which must zero them for the next batch. And each
    thread keeps the smaller ones that it has freed, so batches can take twice their memory.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
        mallopt(_M_ARENA_MAX, 1)
