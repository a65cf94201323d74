import json
import subprocess
import sys

import pytest

import visual_depth
from visual_depth import Cut, FastV, InputError, Resolution, ShortV, Then
from visual_depth.families.flops import Trace
from visual_depth.methods.registry import BUILT_IN, as_entry, from_entry, settings_of
from visual_depth.methods.suits import steps_of


@pytest.mark.parametrize("layers", [2, 4, 30, 80])
def test_every_range_fits_the_depth_and_survives_json_under_labels_of_its_own(layers, tiny_folder):
    required = {
        "Served": {"source": "other", "prices": {"input": 1, "output": 2}},
        "Model": {"source": str(tiny_folder("llava")), "processor": [None, {}, {"do_resize": False}]},
    }
    entries = [{"use": name} | required.get(name, {}) for name in BUILT_IN]
    entries.append({"use": "Options", "body": [{"mm_processor_kwargs": {"size": [1, 2]}}, {"use": "this"}]})
    named = [setting for entry in entries for setting in settings_of(entry, layers)]
    settings = [setting.with_layer_order(range(layers, 0, -1)) for setting in named]
    assert {type(each) for each in settings} == set(BUILT_IN.values())
    assert [each.label for each in settings] == [each.label for each in named]
    assert len({each.label for each in settings}) == len(settings)
    for setting in settings:
        acts = steps_of(setting, layers) or setting.image_steps() or setting.tower_steps() or setting.passes
        assert acts or setting.model_variant() or type(setting).__name__ in ("Options", "Served")
        saved = json.loads(json.dumps(as_entry(setting)))
        assert saved == as_entry(setting) and from_entry(saved) == setting


def test_labels_show_the_first_parameter_and_what_else_was_set():
    both = Then(Resolution(0.5), Then(FastV(0.25, layer=3), ShortV(1, [2])))
    assert (FastV(0.5).label, both.label) == ("FastV(0.5)", "Resolution(0.5)+FastV(0.25, layer=3)+ShortV(1)")


def test_lists_are_swept_and_the_range_fills_in_what_is_missing():
    assert settings_of({"use": "FastV", "share": [0.5, 0.25], "layer": [1, 3]}, 4) == [
        *(FastV(0.5, 1), FastV(0.5, 3), FastV(0.25, 1), FastV(0.25, 3))
    ]
    assert settings_of({"use": "FastV", "layer": 3}, 4) == [FastV(share, 3) for share in (0.75, 0.5, 0.25, 0.1)]
    assert settings_of({"use": "ShortV", "frozen": [1, 2], "order": [4, 2]}, 4) == [
        ShortV(1, (4, 2)),
        ShortV(2, (4, 2)),
    ]
    both = {"use": "Then", "first": {"use": "Resolution", "scale": 0.5}, "second": {"use": "Cut", "layer": [1, 2]}}
    assert settings_of(both, 4) == [Then(Resolution(0.5), Cut(1)), Then(Resolution(0.5), Cut(2))]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"use": "FASTW"}, "nearest built-in one is 'FastV'"),
        ({"share": 0.5}, "add `use`"),
        ({"use": "FastV", "ratio": 0.5}, "no parameter 'ratio'; it has share, layer"),
        ({"use": "Then", "first": {"use": "Cut", "layer": 1}}, "Then needs second"),
        ({"use": "Then", "first": "Cut", "second": "FastV"}, "takes two methods"),
        ({"use": "DivPrune", "share": 64}, "share runs from 0 to 1"),
        ({"use": "FastV", "share": "50%"}, "share runs from 0 to 1"),
        ({"use": "Dart", "share": 0.5, "layer": 0}, "`layer` is a whole number that starts at 1"),
        ({"use": "Resolution", "scale": 2}, "at most 1"),
        ({"use": "ShortV", "frozen": 0.5}, "`frozen` is a whole number"),
        ({"use": "ShortV", "frozen": 2, "order": [3, 3]}, "each once"),
        ({"use": "ShortV", "frozen": 2, "order": [0, 1]}, "starts at 1"),
        ({"use": "ShortV", "frozen": 2}, "needs an `order`"),
        ({"use": "ShortV", "frozen": 1, "order": [5]}, "has 4 layers"),
        ({"use": "Cut", "layer": "50%"}, "whole number of layers"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause(entry, cause):
    with pytest.raises(InputError, match=cause):
        steps_of(from_entry(entry), 4)


def test_every_built_in_is_exported():
    assert all(getattr(visual_depth, name) is BUILT_IN[name] and name in visual_depth.__all__ for name in BUILT_IN)


def test_planning_methods_imports_no_torch():
    program = (
        "import sys\n"
        "from visual_depth.families.registry import FAMILIES\n"
        "from visual_depth.methods.suits import why_unsuited\n"
        "from visual_depth.methods.registry import FOR_KNOWN_FAMILIES as BUILT_IN\n"
        "from visual_depth.methods.registry import settings_of\n"
        "for family in FAMILIES.values():\n"
        "    for setting in (each for name in BUILT_IN for each in settings_of({'use': name}, 2)):\n"
        "        why_unsuited(setting.with_layer_order([1, 2]), family, 2)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_trace_survives_json(llava):
    from tiny_models import picture

    (reply,) = llava.sweep([picture(1)], "What?", [FastV(0.5)], 1)
    assert Trace.from_json(reply.trace.to_json()) == reply.trace
