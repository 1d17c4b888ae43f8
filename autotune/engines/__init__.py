"""Inference engines that read a kernel's configurations from files: writing those, and auditing them."""
