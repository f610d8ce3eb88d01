"""KITTI raw, in the layout of its synced and rectified archives. docs/guides/kitti.md describes it."""
