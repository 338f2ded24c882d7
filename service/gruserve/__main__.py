import sys

from gruserve.cli import main

sys.exit(main())
