"""The images of a search in their order, and what is asked about each. It needs no model."""

from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO

from PIL import Image

from visual_depth.core.ask import LabeledRequest, ModelInfo, PromptFormat, SampleContext, Setting, settings_and_controls
from visual_depth.core.ledger import Ledger, images_in_order
from visual_depth.data.sample import Sample


class Course:
    def __init__(
        self,
        draw: Sequence[Sample],
        prompt_format: PromptFormat,
        model: ModelInfo,
        settings: Sequence[Setting],
        ledger: Ledger,
    ) -> None:
        self.draw, self.prompt_format, self.model = draw, prompt_format, model
        self.places = images_in_order(draw, ledger.race.seed)
        self.ledger = ledger.on(self.places)
        self.order = list(dict.fromkeys([*self.ledger.order, *self.places]))
        self.settings = {setting.label: setting for setting in settings}
        for good, bad in self.ledger.between:
            self.add_between(good, bad)

    def add_between(self, good: str, bad: str) -> str | None:
        """The new setting's label, if there is one. It cannot have an adapter, which would have to be trained."""
        ends = self.settings[good], self.settings[bad]
        method = None if ends[0].adapted else ends[0].method.halfway_to(ends[1].method)
        if not method or method.label in self.settings:
            return None
        self.settings[method.label] = Setting(method)
        return method.label

    @property
    def reached(self) -> dict[str, int]:
        """The number of images of each setting and control."""
        return {label: trial.n for label, trial in self.ledger.race.trials.items()} | self.ledger.controls

    def asked(self, reach: Mapping[str, int], since: Mapping[str, int] = {}) -> Iterator[Iterator[LabeledRequest]]:
        """For each sample that some setting or control has yet to answer. Base is always among them."""
        for index, image in enumerate(self.order[: max(reach.values(), default=0)]):
            if due := [name for name, n in reach.items() if since.get(name, 0) <= index < n]:
                settings = [self.settings[name] for name in due if name in self.settings]
                for place in self.places[image]:
                    yield settings_and_controls(
                        SampleContext(self.draw, place, self.prompt_format, self.model), settings, due
                    )

    def samples(self, images: int) -> Iterator[Sample]:
        return (self.draw[place] for image in self.order[:images] for place in self.places[image])

    def up_to_the_largest(self, images: int) -> int:
        """How many of the first so many images it takes to reach the one with the longest side."""
        files = (self.draw[self.places[image][0]].images for image in self.order[:images])
        sides = [max((max(Image.open(BytesIO(each)).size) for each in own), default=0) for own in files]
        return sides.index(max(sides)) + 1
