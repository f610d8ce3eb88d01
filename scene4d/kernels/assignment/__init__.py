"""Batched linear assignment (Hungarian matching) that stays on the device."""
