"""Faults of GPUs, on devices that are only pretended."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tiny_models import picture
from visual_depth import InputError, load_model
from visual_depth.backends import loading
from visual_depth.backends.engine.tower import TowerLoop
from visual_depth.methods.method import TowerStep
from visual_depth.requests import Turn


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_a_full_gpu_is_an_error_and_not_a_run_on_the_cpu(tiny_folder, monkeypatch, device):
    read_weights = loading.read_weights
    monkeypatch.setattr(loading, "_uses_gpu", lambda device: True)
    # What accelerate does when no layer fits.
    monkeypatch.setattr(
        loading, "read_weights", lambda *given, **own: read_weights(*given, **own | {"device_map": "cpu"})
    )
    with pytest.raises(InputError, match="does not fit the free memory of this job's GPUs"):
        load_model(tiny_folder("llava"), dtype="float32", device=device)


class OneDeviceAtATime(TorchDispatchMode):
    """Refuses floats from two devices in one operation, as CUDA does and the meta device does not always."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        floats = [each for each in tree_leaves(args) if torch.is_tensor(each) and each.is_floating_point()]
        assert len({each.device for each in floats if each.dim()}) <= 1, function
        return function(*args, **kwargs or {})


class Ended(Exception):
    pass


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "gemma4", "internvl", "smolvlm"])
def test_a_step_reads_the_keys_of_a_tower_that_spans_two_devices(kind, tiny_folder):
    model, keys = load_model(tiny_folder(kind), dtype="float32", device="cpu"), []
    tower, inputs = model.family.tower(model.model), model.chat(Turn((picture(1),), "?"))
    tower.layers[1].to("meta")

    class Reading(TowerStep):
        trusted = True

        def __call__(self, patches, seen):
            keys.append(seen.keys())
            raise Ended  # The meta device holds no values to go on with.

    pixels = {name: inputs[name] for name in model.family.vision_inputs if name in inputs}
    loop = TowerLoop(tower, (Reading(2),), model.processor.image_processor)
    with pytest.raises(Ended), torch.no_grad(), loop.installed(), OneDeviceAtATime():
        model.family.image_features(model.model, pixels)
    assert keys[0].is_meta
