"""`python -m cugemm` is the `cugemm` command."""

from cugemm.cli.main import main

if __name__ == "__main__":
    main()
