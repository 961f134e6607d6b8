"""`make gpu`: checks and times the backend on this machine's GPU, or on its CPU."""
