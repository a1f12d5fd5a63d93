"""The device under test. DSCHECKPOINT_GPU_DEVICE=cpu rehearses the scripts without a GPU."""

import os

import torch

ON_GPU = os.environ.get("DSCHECKPOINT_GPU_DEVICE") != "cpu"
if ON_GPU and not torch.cuda.is_available():
    raise SystemExit("torch finds no GPU")
# The last one, so that a stray context on the first can be seen.
DEVICE = torch.device("cuda", torch.cuda.device_count() - 1) if ON_GPU else torch.device("cpu")
if ON_GPU:
    torch.cuda.set_device(DEVICE)


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


if __name__ == "__main__":
    name = torch.cuda.get_device_name() if ON_GPU else "a rehearsal with no GPU"
    print(f"torch {torch.__version__}, {name}")
