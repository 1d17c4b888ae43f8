"""The steps of an expert layer that lie around its two grouped GEMMs."""
