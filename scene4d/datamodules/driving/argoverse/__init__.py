"""The Argoverse 2 Sensor Dataset."""
