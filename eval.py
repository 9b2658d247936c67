"""The same as `nanovwm eval`. See `python eval.py --help`."""

from nanovwm.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("eval"))
