"""One module for each command. A module holds a function of its own name."""
