"""Figures for people to look at. None of these queries reads more than a few shapes' trials."""
