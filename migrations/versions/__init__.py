"""One script for each revision. Its file name starts with the revision's four digits."""
