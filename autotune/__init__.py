"""The tuner: declaring kernels, searching, checking, timing, storing and looking up."""
