import os

from .serve import stand_in
from .server import ENVIRONMENT

os.environ.update(ENVIRONMENT)
stand_in()
