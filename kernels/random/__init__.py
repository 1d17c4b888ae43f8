"""Random fill with Widynski's Squares generator."""
