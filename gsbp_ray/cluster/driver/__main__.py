"""python -m gsbp_ray.cluster.driver STORAGE RUN_ID LAUNCH"""

import sys

from gsbp_ray.cluster.driver.launch import Driver
from gsbp_ray.runs.storage import Storage

if __name__ == "__main__":
    Driver(Storage(sys.argv[1]), sys.argv[2], int(sys.argv[3])).run()
