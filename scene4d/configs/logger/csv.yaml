# Only logs/version_N/metrics.csv, which every logger also writes.
name: csv
