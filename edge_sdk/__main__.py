"""`python -m edge_sdk` is the `fedward` program."""

from edge_sdk.cli import main

main()
