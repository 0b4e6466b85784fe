"""`python -m dubio` is the `dubio` command."""

from dubio.experiments.cli import main

if __name__ == "__main__":
    main()
