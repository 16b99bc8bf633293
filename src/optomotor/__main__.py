"""`python -m optomotor`."""

from optomotor.cli import main

main()
