"""File formats, atomic writes, provenance records and the sample types."""
