"""Makes an export a model of lmms-eval: `lmms-eval --model visual_depth --model_args export=FOLDER`."""

from typing import Any


def manifest() -> Any:
    """Returns the plugin's manifest. lmms-eval calls this at every start, so the model is named and not imported."""
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest("visual_depth", simple_class_path="visual_depth.lmms_plugin.model.Exported")
