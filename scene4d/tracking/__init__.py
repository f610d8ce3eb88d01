"""3D multi-object tracking, and the evaluation of detections and tracks. Imports nothing from the model."""
