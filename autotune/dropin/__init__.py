"""A replacement for `triton.autotune` that runs in the calling process."""
