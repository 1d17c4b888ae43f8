"""Declaring a kernel with `tunable`, and finding declared ones."""
