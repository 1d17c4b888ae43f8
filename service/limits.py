"""What one request may ask for. Each limit is well above real use; `description.py` states them."""

MAX_BODY_BYTES = 4 * 2**20
MAX_LOOKUPS = 2_000
MAX_PAGE = 1_000
MAX_QUEUED_RUNS = 100
MAX_RUN_SHAPES = 2_000
MAX_SIZE = 2**36
MAX_VOLUME = 2**52
