"""Trainer construction, callbacks, loggers and FSDP."""
