"""Imported first by the fork server: a pool of threads would hang the ranks that inherit it."""

import torch

torch.set_num_threads(1)
