"""FP8 and MXFP4 operands: their classes, their names in a shape, and the quantising of rows."""
