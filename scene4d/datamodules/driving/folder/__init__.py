"""The directory layout for a user's own rig (`data=folder`). docs/guides/datasets.md describes it."""
