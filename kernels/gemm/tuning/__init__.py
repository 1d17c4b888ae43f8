"""What the tuner asks of the GEMMs: inputs, a reference, baselines, candidates and a default."""
