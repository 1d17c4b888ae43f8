"""The documents that the service takes and gives. The client shares them, so they import only pydantic."""
