"""A pretend CUDA and NCCL for torch's CPU build: `python -m emulator program.py`.

Tensors really are on `cuda:N` for the dispatcher, autograd's device threads and autocast, but run
the CPU's kernels. So values are real, mixed devices raise as on a GPU, and kernels, host syncs and
bytes can be counted. It models no streams, cuDNN, fused attention, CUDA's random numbers or kernels
that CUDA lacks, and says nothing about speed.
"""
