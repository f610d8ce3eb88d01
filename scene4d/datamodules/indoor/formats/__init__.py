"""One reader per recording format. `registry.RecordingFormat` is their interface."""
