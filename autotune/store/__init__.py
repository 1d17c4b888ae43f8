"""The results database. The only part that speaks SQL."""
