"""The public calls and layers, and the one path that they all take."""
