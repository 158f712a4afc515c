"""`python -m scalable_fa` is the `scalable-fa` command."""

from scalable_fa.cli import main

if __name__ == "__main__":
    main()
