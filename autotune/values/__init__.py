"""The values that every other part exchanges. Free of torch, Triton and SQL."""
