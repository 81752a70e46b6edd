"""Every timing, side by side in one run. Run it on an idle machine; it takes about 15 minutes.

Name parts to run only those: ``python speed.py steps search``.
"""

import sys
from importlib import import_module

PARTS = ("steps", "cells", "search", "batches", "start", "growth", "training")

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(f"\n== {part}", flush=True)
        import_module(f"timed.{part}").main()
