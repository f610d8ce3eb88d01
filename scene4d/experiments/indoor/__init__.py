"""The parts that `map` and indoor `eval` share: building FreeOcc from a config, and running it."""
