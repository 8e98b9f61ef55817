"""scripts/test.sh puts this on the path of every process that the tests start.

Python's collector walks all of torch again and again while that is imported, and after. It took a
seventh of the tests' time.
"""

import gc

gc.set_threshold(50_000, 20, 100)
