"""Tuning, validating and benchmarking: the loops over workers and the store."""
