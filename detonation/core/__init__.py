"""The seams that every method is written against, and the engine that runs any of them."""
