"""MXFP4 weights on the device: a portable load, and two Gluon kernels for bf16 rows on Hopper."""
