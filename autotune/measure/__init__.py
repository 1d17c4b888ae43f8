"""What a worker process does: compile, check and time."""
