"""Config composition, validation and table recipes."""
