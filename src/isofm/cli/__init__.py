"""The command line: parsing and printing only, with a module for each command.

A command imports its implementation when it runs, so that `--help` imports neither torch nor NumPy.
"""

from isofm.cli.app import main

__all__ = ["main"]
