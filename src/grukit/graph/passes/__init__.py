"""From a graph to the loops that compute one frame of it, and the memory that they use."""
