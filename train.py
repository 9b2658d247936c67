"""The same as `nanovwm train`. See `python train.py --help`."""

from nanovwm.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("train"))
