"""Imported last by the fork server: a rank that walked torch's heap would copy all its pages."""

import gc

gc.freeze()
