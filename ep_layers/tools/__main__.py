import sys

from ep_layers.tools.cli import main

sys.exit(main())
