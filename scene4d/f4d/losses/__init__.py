"""The training losses. Each depends on its head even for a batch without labels, so that DDP ranks stay in step."""
