# No further callbacks. Add any Lightning callback as +callbacks.NAME._target_=MODULE.CLASS.
{}
