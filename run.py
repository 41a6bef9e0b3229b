#!/usr/bin/env python3
"""The container's entry point: the same command as ``nsaad``."""

import sys

from nsaad_bids.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
