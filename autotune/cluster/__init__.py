"""Spreading a sweep over many machines."""
