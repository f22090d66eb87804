import os

from .server import ENVIRONMENT

os.environ.update(ENVIRONMENT)
