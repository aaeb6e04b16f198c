"""Lets `python -m trainer_plugins` do what the `trainer-plugins` command does."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
