"""Dense, grouped and list GEMMs."""
