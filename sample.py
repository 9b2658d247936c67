"""The same as `nanovwm sample`. See `python sample.py --help`."""

from nanovwm.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("sample"))
