"""Worker processes that can be killed, seen from the tuner."""
