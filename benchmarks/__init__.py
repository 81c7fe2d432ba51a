import logging

logging.getLogger("torchdebug").setLevel(logging.ERROR)
