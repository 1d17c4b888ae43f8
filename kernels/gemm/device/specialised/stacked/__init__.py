"""The warp-specialised kernel for a result [G,M,N], as the weights' gradient is."""
