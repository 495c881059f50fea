#!/usr/bin/env python3
"""The same as `exportkit batch`."""

import sys

from exportkit.cli import main

sys.argv.insert(1, "batch")
main()
