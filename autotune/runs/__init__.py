"""Durable runs: queued in the database, and taken by whichever worker can run them."""
