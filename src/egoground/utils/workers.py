"""Lifetime of process-pool workers."""

import multiprocessing
import os
import threading


def exit_with_parent() -> None:
    """Terminate this worker when its parent exits. Otherwise it would wait for tasks forever."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
