# Geometry only.
{}
