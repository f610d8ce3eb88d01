"""FreeOcc as a ROS 2 node, which speaks DDS directly and so needs no ROS installation."""
