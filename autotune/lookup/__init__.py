"""Answering which configuration to use. Free of torch and Triton."""
