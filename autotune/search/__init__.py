"""Which configurations to try next. Knows nothing of kernels, devices or the database."""
