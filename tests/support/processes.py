import contextlib

import psutil


def has_loaded_torch(process):
    return any("libtorch" in mapped.path for mapped in process.memory_maps())


def alive(candidates):
    living = []
    for process in candidates:
        with contextlib.suppress(psutil.NoSuchProcess):
            living += [process] * (
                process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            )
    return living
