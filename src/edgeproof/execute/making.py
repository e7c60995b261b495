"""`--to` and `--precision`: making the variants before a run, and keeping the calibration samples apart."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from edgeproof.checks.values import Outputs
from edgeproof.errors import Refusal, listing, plural
from edgeproof.execute import route_selection
from edgeproof.execute.group import MadeVariant, model_job, outputs_in
from edgeproof.execute.real_states import with_real_states
from edgeproof.formats.base import format_named, format_of
from edgeproof.formats.compiled import Target, target_on, targets
from edgeproof.formats.description import Model
from edgeproof.formats.read import read_model
from edgeproof.hosts.base import LocalHost
from edgeproof.inputs.feed import Feed
from edgeproof.inputs.image_to_tensor import dequantize
from edgeproof.inputs.shipped import Shipped
from edgeproof.inputs.slots import Array, Port, batch_axes, shapes_text
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.progress import Progress
from edgeproof.schema.plan import GroupPlan, Inputs, Route
from edgeproof.schema.values import CONVERTIBLE, Portion, Recipe, read_recipe
from edgeproof.variants import cache
from edgeproof.variants.conversion import FIXED, Sample
from edgeproof.variants.converter import NotMade
from edgeproof.variants.maker import FORMATS, spread, why_not_convertible, why_unfit
from edgeproof.variants.workshop import Workshop
from edgeproof.worker import missing

JUDGING = Portion(2, 5, 5)
PROVING_SAMPLES = 4
FeedOf = Callable[[Inputs], Feed]


def wanted_formats(plan: GroupPlan, model: Model, for_routes: bool = False) -> list[str]:
    """Return the words of --to. A PyTorch source, or any with `for_routes`, is also converted for the named routes."""
    found, convertible = list(plan.making.to), model.format in ("onnx", "torch")
    if not found and convertible and (for_routes or model.format == "torch"):
        for route in route_selection.named_routes(plan):
            read = routes.runtimes()[route.runtime].formats
            own = [model.format] if model.format in read else [each for each in CONVERTIBLE if each in read]
            found += [target.key] if (target := target_on(route)) and target.made_from and target.key else own[:1]
    if model.format == "torch":
        found = [each for each in found if each != "torch"] or ["onnx"] * bool(for_routes or plan.making.precision)
    for word in found:
        if (wanted := _format_for(word)) != model.format and (not convertible or model.compiled_for):
            problem = f"{plan.variants[0]} is {format_of(model).title}, and cannot become {format_named(wanted).title}."
            raise Refusal(problem, "Give its ONNX or PyTorch source.")
    return list(dict.fromkeys(found))


def _device_for(word: str) -> Target | None:
    return next((each for each in targets().values() if each.key == word and each.made_from), None)


def _format_for(word: str) -> str:
    return device.made_from.to if (device := _device_for(word)) and device.made_from else word


def own_route(model_format: str) -> Route:
    """Return the route on which a format's files are proven: its own runtime's, held to fp32 where it would choose."""
    names = [name for name, _ in routes.tuned_routes(model_format)]
    (route,) = routes.parse_route(next((name for name in names if name.startswith(f"{model_format}:")), names[0]))
    exact = "f32" in routes.device_of(route).options.get("precision", ())
    return replace(route, options={"precision": "f32"}) if exact else route


def require_runtimes(formats: Sequence[str]) -> None:
    for each in map(_format_for, formats):
        if not (runtime := routes.runtimes()[own_route(each).runtime]).installed:
            problem = f"Files in {format_named(each).title} are proven by running them, and their runtime is missing."
            raise Refusal(problem, missing.advice(runtime.install))


def _recipes(plan: GroupPlan, model: Model, formats: Sequence[str]) -> list[tuple[str, Recipe]]:
    """Return each word of --to with each of its recipes. `convert` makes a float file only if no precision is named."""
    named, found = list(map(read_recipe, plan.making.precision)), []
    for word in formats or [model.format]:
        to = "" if _format_for(word) == model.format else _format_for(word)
        plain = [Recipe("repaired")] * bool(to and not (named and plan.converting))
        if (device := _device_for(word)) and device.made_from:
            own = [replace(each, precision=device.made_from.precision) for each in named if each.precision == "int8"]
            found += [(word, replace(each, to=to)) for each in own or [device.made_from]]
        else:
            found += [(word, replace(each, to=to)) for each in dict.fromkeys([*plain, *named])]
    return found


def make_variants(
    plan: GroupPlan, model: Model, feed_of: FeedOf, progress: Progress
) -> tuple[GroupPlan, list[MadeVariant], list[Note]]:
    """Make the variants. Return them, the plan with the shapes and samples that are left to judge them, and notes."""
    formats = wanted_formats(plan, model)
    if not (recipes := _recipes(plan, model, formats)):
        return plan, [], []
    require_runtimes(formats)
    only_repairs = all(not recipe.lossy and (recipe.to or model.format in FORMATS) for _, recipe in recipes)
    if not only_repairs and model.format != "torch" and (refusal := why_not_convertible(model)):
        raise refusal
    as_given = feed = feed_of(plan.inputs)
    if feed.shapes_vary and any(recipe.to in FIXED for _, recipe in recipes):
        plan = replace(plan, inputs=replace(plan.inputs, shapes=largest_shapes(feed)))
        feed = feed_of(plan.inputs)
    made, notes, words = [], [], dict(plan.recipes)
    with workshop_for(plan, model, feed, only_repairs and not formats, progress, as_given) as workshop:
        if any(recipe.calibrated for _, recipe in recipes):
            portion = plan.inputs.portion or (None if plan.making.calibration else JUDGING)
            workshop.calibration = calibration_feed(plan, feed, feed_of, portion)
            plan = replace(plan, inputs=replace(plan.inputs, portion=portion))
            count = workshop.calibration.count
            kind = "generated sample" if workshop.calibration.generated else "sample"
            message = f"int8 was calibrated on {count} {plural(kind, count)}, which no check used."
            advice = " It is usually more exact with more: give more --inputs, or --frames of a video."
            notes.append(Note("calibration", message + (advice if count < 10 else "")))
        for word, recipe in recipes:
            try:
                variant = workshop.make(recipe)
            except NotMade as reason:
                made.append(MadeVariant(recipe, word, workshop.name(recipe), f"It could not be made. {reason}"))
                continue
            matches = workshop.converted(recipe.to).matches if recipe.to not in ("", "onnx") else {}
            found = MadeVariant(recipe, word, variant.path, matches=matches)
            made.append(_for_device(found, device, progress) if (device := _device_for(word)) else found)
            words[made[-1].path] = variant.words
            notes += [Note("for-device", remark) for remark in made[-1].remarks]
    if fixed := [each.recipe.to for each in made if not each.why_not and each.recipe.to in FIXED]:
        notes += [Note("shapes-fixed", text) for text in on_fixed_shapes(fixed, model, feed)]
    return replace(plan, recipes=words), made, notes


def on_fixed_shapes(formats: Sequence[str], source: Model, feed: Feed) -> list[str]:
    """Return a sentence if files of these formats lack more of the source's dynamic dimensions than its batch size."""
    batches = batch_axes(source.inputs, feed.shapes(0))
    shapes = (tensor.shape or (None, None) * (tensor.shape is None) for tensor in source.inputs)
    if not any(
        size is None and k != batch
        for shape, batch in zip(shapes, batches, strict=True)
        for k, size in enumerate(shape)
    ):
        return []
    titles = " and ".join(dict.fromkeys(format_named(each).title for each in formats))
    return [f"In {titles} the model takes only {shapes_text(feed.shapes(0))}. For another shape, give --shape."]


def _for_device(made: MadeVariant, device: Target, progress: Progress) -> MadeVariant:
    """Add what a device would take of a file, and compile it where the device's compiler is installed."""
    plain = read_model(made.path)
    remarks, name = device.outlook(plain), Path(made.path).name
    if lacking := device.lacks_compiler(name):
        return dataclasses.replace(made, remarks=[*remarks, lacking])

    def write(out: Path) -> None:
        progress(f"Compiling for the {device.name}", 0)
        out.write_bytes(Path(made.path).read_bytes())
        device.compile(out, Path(device.compiled_name(str(out)) or ""))

    try:
        path = cache.obtain_file({"sha256": list(plain.hashes.values()), "for": device.name}, name, write)
    except ValueError as error:
        return MadeVariant(made.recipe, made.asked, name, f"It could not be compiled. {error} {' '.join(remarks)}")
    compiled = Path(device.compiled_name(str(path)) or "")
    return dataclasses.replace(made, path=str(path), compiled=compiled, remarks=remarks)


def largest_shapes(feed: Feed) -> dict[str, tuple[int, ...]]:
    """Return the shapes that hold every sample, by the inputs' names."""
    return {
        port.tensor.name: tuple(port.varying[k][1] if k in port.varying else size for k, size in enumerate(port.sizes))
        for port in feed.ports(0)
    }


def workshop_for(
    plan: GroupPlan, model: Model, feed: Feed, fix_shapes: bool, progress: Progress, as_given: Feed | None = None
) -> Workshop:
    """`as_given` has the samples at their own shapes, where `feed` has brought them to one."""

    def samples(fixed: bool) -> list[Sample]:
        chosen = copy.copy(feed if fixed else as_given or feed)
        chosen.keep([chosen.kept[k] for k in spread(range(chosen.count), PROVING_SAMPLES)])
        chosen, names = with_real_states(chosen, plan.timing.timeout), [tensor.name for tensor in model.inputs]
        return [dict(zip(names, chosen.sample(k)[0], strict=True)) for k in range(chosen.count)]

    if feed.generates and (others := [word for word in plan.making.to if word not in ("onnx", model.format)]):
        problem = f"A language model with a cache cannot become {listing(others)}."
        raise Refusal(problem, "Use --to onnx. OpenVINO runs that file too.")
    for recipe in map(read_recipe, plan.making.precision):
        for each in wanted_formats(plan, model) or [model.format]:
            if refusal := why_unfit(recipe, _format_for(each), feed.generates):
                raise refusal
    run = partial(_outputs_of, timeout=plan.timing.timeout)
    return Workshop(model, feed, fix_shapes, samples, run, progress, route_selection.llama_route(plan))


def _outputs_of(model: Model, samples: Sequence[Sequence[Array]], timeout: float) -> list[Outputs]:
    """Run samples through a file on its own runtime. Raises NotMade with the runtime's words."""
    route, shipped = own_route(model.format), Shipped(model.path)
    if "safe_int8" in routes.device_of(route).options:
        route = replace(route, options=route.options | {"safe_int8": "1"})
    ports = [Port(model, tensor, value.shape, shipped) for tensor, value in zip(model.inputs, samples[0], strict=True)]
    for k, port in enumerate(ports):
        sizes = zip(*(sample[k].shape for sample in samples), strict=True)
        port.varying = {axis: (min(each), max(each)) for axis, each in enumerate(sizes) if len(set(each)) > 1}
    job = model_job("proof", model, ports, route, timeout)
    job["calls"] = [{"inputs": list(sample), "reset": True} for sample in samples]
    with LocalHost() as host:
        found = list(outputs_in(host.agent.check(jobs=[job], more=False), NotMade))
    return [
        {t.name: dequantize(v, t) if t.scale else v for t, v in zip(model.outputs, each, strict=True)} for each in found
    ]


def calibration_feed(plan: GroupPlan, feed: Feed, feed_of: FeedOf, judging: Portion | None) -> Feed:
    """Return the samples of --calibration or else of the inputs, without any that `judging` takes (None takes all)."""
    source = (
        feed_of(replace(plan.inputs, paths=plan.making.calibration)) if plan.making.calibration else copy.copy(feed)
    )
    if source.generated and not plan.making.calibrate_generated:
        raise Refusal(
            "int8 is calibrated on data, and ranges taken from generated data give wrong answers on real data.",
            "Give real samples with --inputs. To see only its speed, add --calibrate-generated.",
        )
    judged = feed.indices_in(judging)
    taken = set(map(feed.content, judged))
    free = [k for k in source.distinct if source.content(k) not in taken]
    if not free or not judged:
        raise Refusal(
            "The samples that calibrate int8 must not be those that judge it, and there are too few for both.",
            "Give at least 10 different samples with --inputs, or other ones with --calibration.",
        )
    source.keep(spread(free))
    return with_real_states(source, plan.timing.timeout)
