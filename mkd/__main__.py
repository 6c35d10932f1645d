import sys

from mkd.cli import main

sys.exit(main())
