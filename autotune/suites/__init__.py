"""Lists of shapes: built in, read from a file, or worked out from a model. Free of torch."""
