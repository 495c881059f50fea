"""`python -m exportkit` is the command line."""

from exportkit.cli import main

main()
