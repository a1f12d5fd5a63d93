"""Cold loads into new tensors, against the other libraries that are made for loading models.

The suite `formats` has Run:ai's, which is the fastest of them.
"""

from statistics import median

import dscheckpoint

from . import data, peers
from .measure import ratios, show, show_rates, sync, take_turns
from .peers import contender, save_ours, touched
from .suites import OURS, versus, weights


def load_with_runai(path):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        return dict(streamer.get_tensors())


def load_with_fastsafetensors(path):
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(path)], nogds=True, device="cpu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def save_with_flashpack(state, path):
    from flashpack import pack_to_file

    pack_to_file(state, str(path), None)
    sync(path)


def load_with_flashpack(path):
    from flashpack.deserialization import revert_from_file

    return touched(revert_from_file(str(path)))


def save_with_tensorizer(state, path):
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(str(path))
    serializer.write_state_dict(state)
    serializer.close()
    sync(path)


def load_with_tensorizer(path):
    from tensorizer import TensorDeserializer

    with TensorDeserializer(str(path), device="cpu", num_readers=2) as tensors:
        return dict(tensors)


def loaders(folder, rounds):
    state, plain = weights(), folder / "file.safetensors"
    contenders = {
        OURS: contender(folder / "ours", state, save_ours("auto"), dscheckpoint.load),
        "fastsafetensors": contender(
            plain, state, peers.save_safetensors, load_with_fastsafetensors
        ),
        "flashpack": contender(folder / "pack", state, save_with_flashpack, load_with_flashpack),
        "tensorizer": contender(folder / "t", state, save_with_tensorizer, load_with_tensorizer),
    }
    times = take_turns(contenders, rounds)
    times = {key: seconds for key, seconds in times.items() if key[1] == "load"}
    show_rates("bf16 weights, loaded into new tensors", times, data.size_of(state))
    others = list(contenders)[1:]
    for peer in others:
        versus(times, "load", peer)
    lowest = min((ratios(times, (OURS, "load"), (peer, "load")) for peer in others), key=median)
    show(f"load: {OURS} / the fastest of them", lowest, at_least=1.6)


SUITES = {"loaders": loaders}
