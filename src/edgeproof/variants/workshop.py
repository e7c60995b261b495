"""Makes a source's variants in any format. A recipe is a chain of steps: export, convert, and lower the precision."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from edgeproof.formats.base import format_named
from edgeproof.formats.description import Model
from edgeproof.formats.read import read_model
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.slots import Array
from edgeproof.progress import Progress
from edgeproof.schema.plan import Route
from edgeproof.schema.values import Recipe
from edgeproof.variants.conversion import FIXED, Conversion, Converted, Run, Sample, adapted
from edgeproof.variants.converter import NoTime, NotMade
from edgeproof.variants.llama import quantize
from edgeproof.variants.maker import Made, Maker
from edgeproof.variants.sources import export_onnx

NO_NCNN_INT8 = "ncnn's int8 needs its tools ncnn2table and ncnn2int8, which no package has. It takes fp16 here."


class Workshop:
    """`feed` gives the shapes. `samples(fixed)` gives those that prove a conversion, in one shape if `fixed`.

    `calibration` has the source's samples to calibrate on, and may be set later. `llama` quantizes GGUF files.
    """

    def __init__(
        self,
        source: Model,
        feed: Feed,
        fix_shapes: bool,
        samples: Callable[[bool], list[Sample]],
        run: Run,
        progress: Progress,
        llama: Route,
    ) -> None:
        self._llama = llama
        self.model, self.progress = source, progress
        self.calibration: Feed | None = None
        self._feed, self._fix_shapes, self._samples, self._run = feed, fix_shapes, samples, run
        self._held = ExitStack()
        self._makers: dict[str, Maker] = {}
        self._conversions: dict[bool, Conversion] = {}
        self._converted: dict[str, Converted | NotMade] = {}
        self._export: tuple[Model, str] | None = None
        own = self._makers[""] = self._held.enter_context(Maker(source, feed, fix_shapes, progress))
        self.may_repair, self.may_fix = own.may_repair, own.may_fix

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def install(self, recipes: list[Recipe]) -> None:
        """Make the environments that these recipes need, so that no time limit has to allow for that."""
        for recipe in recipes:
            if recipe.to not in ("", "onnx"):
                self._conversion(recipe.to).tool(f"to_{recipe.to}").install()
            if (recipe.to or self.model.format) == "tflite" and (recipe.lossy or not recipe.to):
                self._conversion("tflite").tool("for_tflite").install()

    def name(self, recipe: Recipe) -> str:
        if not recipe.to:
            return self._makers[""].name(recipe)
        precision = f"_{replace(recipe, to='').label}" if recipe.lossy else ""
        return f"{Path(self.model.path).stem}{precision}{format_named(recipe.to).suffixes[0]}"

    def onnx(self, limit: float | None = None) -> tuple[Model, str]:
        """Return the source as ONNX, and how it became that."""
        if self.model.format != "torch":
            return self.model, ""
        if self._export is None:
            made = export_onnx(self.model, self.progress, limit)
            self._export = read_model(made.path), made.words
        return self._export

    def make(self, recipe: Recipe, limit: float | None = None) -> Made:
        """Make a variant, or take it from the cache. `limit` is in seconds. Raises NotMade."""
        within = replace(recipe, to="")
        if self.model.gguf:
            path = quantize(self.model, recipe.precision, self.name(recipe), self._llama, self.progress, limit)
            return Made(str(path), f"{recipe} by llama.cpp")
        if not recipe.to:
            return self._maker("", limit).make(within, limit)
        if recipe.to == "ncnn" and recipe.lossy and within != Recipe("fp16"):
            raise NotMade(NO_NCNN_INT8)
        onnx, exported = self.onnx(limit)
        if recipe.to == "onnx":
            plain = not recipe.lossy and not recipe.fixed
            return _after([exported], Made(onnx.path, "") if plain else self._maker("onnx", limit).make(within, limit))
        converted, conversion = self.converted(recipe.to, limit), self._conversion(recipe.to)
        if not recipe.lossy:
            return _after([exported, *converted.changes], Made(converted.model.path, ""))
        if recipe.to == "tflite":
            return _after([exported, *converted.changes], self._maker("tflite", limit).make(within, limit))
        if within == Recipe("fp16"):
            path = conversion.unproven(converted.hub, recipe.to, self.name(recipe), True, limit)
            return _after([exported, *converted.changes], Made(str(path), "fp16"))
        quantized = self._maker("onnx", limit).make(within, limit)
        path = conversion.unproven(read_model(quantized.path), recipe.to, self.name(recipe), False, limit)
        return _after([exported, quantized.words], Made(str(path), converted.changes[-1]))

    def converted(self, to: str, limit: float | None = None) -> Converted:
        """Return the float file of a format other than ONNX, proven against the ONNX one."""
        if to not in self._converted:
            self.onnx(limit)
            try:
                self._converted[to] = self._conversion(to).proven(to, self.name(Recipe("repaired", to=to)), limit)
            except NoTime:
                raise  # A later call may have more.
            except NotMade as reason:
                self._converted[to] = reason
        if isinstance(found := self._converted[to], NotMade):
            raise found
        return found

    def most_sensitive(self, recipe: Recipe, seconds: float) -> list[str]:
        """Return the layers, with the one that suffers most from this precision first."""
        return [] if recipe.to == "ncnn" else self._maker(recipe.to, seconds).most_sensitive(recipe, seconds)

    def require_part(self, recipe: Recipe, limit: float | None) -> None:
        if recipe.part:
            self._maker(recipe.to, limit).require_part(recipe, limit)

    def _conversion(self, to: str) -> Conversion:
        if (fixed := to in FIXED) not in self._conversions:
            onnx, samples = lambda: self.onnx()[0], partial(self._samples, fixed)
            self._conversions[fixed] = Conversion(onnx, samples, self._run, self.progress)
            self._held.callback(self._conversions[fixed].close)
        return self._conversions[fixed]

    def _maker(self, to: str, limit: float | None) -> Maker:
        """Return what lowers the precision for a format. An IR is made from a quantized ONNX file."""
        if to and to != "tflite":
            to = "" if self.model.format == "onnx" else "onnx"
        if to not in self._makers:
            model = self.converted(to, limit).model if to == "tflite" else self.onnx(limit)[0]

            def adapt(values: list[Array]) -> list[Array]:
                return adapted(dict(zip((t.name for t in self.model.inputs), values, strict=True)), self.model, model)

            self._makers[to] = self._held.enter_context(Maker(model, self._feed, False, self.progress, adapt))
        self._makers[to].calibration = self.calibration
        return self._makers[to]


def _after(steps: list[str], made: Made) -> Made:
    return Made(made.path, "; ".join(filter(None, [*steps, made.words])))
