"""From overrides to a finished run: configs, jobs and run folders."""
