"""The Lightning callbacks of the train and eval commands."""
