"""The state of torch's generators. Compiled steps draw their keys from rank 0's CPU generator."""

import torch

RandomState = dict[str, bytes]  # By the type of device.


def current(device: torch.device) -> RandomState:
    """Of the CPU's generator, and of `device`'s."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def restore(saved: RandomState, device: torch.device) -> None:
    states = {kind: torch.frombuffer(bytearray(state), dtype=torch.uint8) for kind, state in saved.items()}
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
