"""The `circlet` command."""

import atexit
import gc
import logging
import signal
import sys


def main() -> None:
    """Run the command line."""
    # Exiting through an exception, as on Ctrl-C, removes partial outputs and saves checkpoints.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    logging.getLogger().addHandler(logging.NullHandler())  # decoders log errors that they recover from
    # Numba and SciPy create many long-lived objects; collecting them at start-up and exit is a fifth of a short run.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from circlet.cli.app import build_app

    build_app(sys.argv)(prog_name="circlet")


if __name__ == "__main__":
    main()
