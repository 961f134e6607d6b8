"""`python -m simulator` is the `detonation` command, in the form that torchrun starts."""

from simulator.cli import main

if __name__ == "__main__":
    main()
