"""No server: the caller runs the model itself. No server can do better with the same runtime."""

from contextlib import nullcontext

import models
from player import play

if __name__ == "__main__":
    play(None, lambda place, file: nullcontext(models.load(file)))
