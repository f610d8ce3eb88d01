"""One uncalibrated camera: a dashcam video, or a directory of images."""
