"""The GEMMs' epilogue, and `linear_combination`, which is that epilogue alone."""
