"""What a vendor's driver would offer: a count, a current device, and costly initialisation."""

import threading

DEVICE_COUNT = 2
initialized = set()
_thread = threading.local()


def initialize(index):
    initialized.add(index)


def get_device():
    return getattr(_thread, "device", 0)


def set_device(index):
    _thread.device = index
