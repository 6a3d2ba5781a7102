"""`python -m isofm`, which is also how `torchrun` starts it."""

from isofm.cli import main

if __name__ == "__main__":
    main()
