"""Matrix products: the arithmetic of each precision, register tiles, and a loop for each layout of the weights."""
