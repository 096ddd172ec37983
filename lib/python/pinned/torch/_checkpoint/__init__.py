# SPDX-License-Identifier: MIT
"""Loads and saves checkpoints with the library's loader. From the bottom up:

header      the safetensors format, both ways
index       which files make up a folder's checkpoint
progress    the progress bar
tensors     what the loader can do with a tensor's memory, and when
reading     stored tensors, or slices of them, into memory
writing     tensors into files, directly or by way of a copy on the host
draft       files that take a checkpoint's place in one step
loading     safe_open, load_file and load_into
saving      save_file and save_async
takeover    install(checkpoints=True)
"""
