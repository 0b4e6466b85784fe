"""Hand-written native loops: how they are compiled and cached, and the pieces that several layers share."""
