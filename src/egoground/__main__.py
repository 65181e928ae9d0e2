import sys

from egoground.cli import main

sys.exit(main())
