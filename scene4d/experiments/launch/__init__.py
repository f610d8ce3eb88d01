"""Jobs, run directories and launchers."""
