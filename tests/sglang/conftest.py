import os

from ..engines import GPU
from .serve import stand_in
from .server import ENVIRONMENT

os.environ.update(ENVIRONMENT)
if not GPU:
    stand_in()
