"""Put on PYTHONPATH by `tiletune run`. Holds nothing else, as all of it becomes importable by bare name."""
