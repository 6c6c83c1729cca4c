"""`python -m undertow` is the command line."""

import sys

from undertow.cli import main

sys.exit(main())
