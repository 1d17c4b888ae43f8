"""What every kernel family shares."""
