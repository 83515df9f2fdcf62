"""`python -m lowerkit.common` is the `lowerkit` command."""

import sys

from .cli import main

sys.exit(main())
