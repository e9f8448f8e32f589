import sys

from infersan.cli import main

sys.exit(main())
