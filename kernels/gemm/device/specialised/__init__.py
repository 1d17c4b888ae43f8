"""The warp-specialised kernel for Hopper, in Gluon."""
