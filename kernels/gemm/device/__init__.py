"""The GEMMs' device code."""
