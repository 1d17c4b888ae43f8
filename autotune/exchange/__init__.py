"""Results that travel: the export file, and the formats of other tools."""
