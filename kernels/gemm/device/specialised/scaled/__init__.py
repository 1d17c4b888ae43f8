"""The warp-specialised kernel for two FP8 operands."""
