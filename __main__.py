"""The entry of the `thunkline` command."""

from .engine.cli.command import main

if __name__ == "__main__":
    raise SystemExit(main())
