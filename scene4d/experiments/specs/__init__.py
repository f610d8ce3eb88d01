"""One module per command, with its `CommandConfig` subclass. None imports NumPy, torch or Lightning."""
