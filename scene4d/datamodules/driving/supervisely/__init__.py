"""Point cloud episodes, as the annotation tool Supervisely exports them."""
