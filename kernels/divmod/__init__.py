"""Division of unsigned 32-bit integers by a divisor known only at run time."""
