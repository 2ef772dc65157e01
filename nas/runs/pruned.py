"""A pruned run's model, or the original that it was cut from, as a command's argument."""

from typing import TYPE_CHECKING, Any, NamedTuple

from .run import Result, Run

if TYPE_CHECKING:
    import torch

FULL = "full"


class Listed(NamedTuple):
    run: Run
    is_original: bool = False

    @property
    def name(self) -> str:
        return self.run.result["model"] if self.is_original else str(self.run.folder)

    @property
    def row(self) -> Result:
        """What names it in a result."""
        key = "baseline" if self.is_original else "architecture"
        return {"architecture": self.run.result[key], "name": self.name}

    def load(self, dtype: "torch.dtype", device: "torch.device") -> tuple[Any, Any]:
        """The transformers model and its tokenizer. One that would not fit is refused."""
        from ...evaluate.measure.memory import Footprint
        from ...supernet.pretrained import loading
        from ...supernet.pretrained.families import family_of
        from ...supernet.pretrained.placement import place

        count = self.run.result["parameters_before" if self.is_original else "parameters_after"]
        advice = "Add --precision bfloat16, or give fewer models at once."
        rooms = Footprint(count * dtype.itemsize, 0, advice, advice).rooms(device, self.name)
        if self.is_original:
            family = family_of(loading.load_config(self.name))
            model = loading.load_original(self.name, family, mapped=False)
        else:
            model = loading.load_pruned(self.run.folder, mapped=False)
        tokenizer = loading.load_tokenizer(self.name, model.config)
        return place(loading.cast(model, dtype), rooms), tokenizer
