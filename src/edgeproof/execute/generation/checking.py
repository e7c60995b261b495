"""Teacher forcing: every candidate gets the same passages, and its distributions are held against the references'.

Passages go one at a time, and only each token's KL is kept.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace

from edgeproof.errors import Refusal, in_one_line
from edgeproof.execute.checking.check_pass import drop_unfit
from edgeproof.execute.context import Context, NoExactCopy
from edgeproof.execute.generation.jobs import generation_job
from edgeproof.execute.generation.text import TextFeed
from edgeproof.execute.placement import placement_of, runtime_of, why_idle
from edgeproof.execute.route_selection import llama_route
from edgeproof.formats.base import ExactCopy, format_of
from edgeproof.hosts.base import Host
from edgeproof.inputs.decoders import gives_only_last, vocabulary_size
from edgeproof.inputs.slots import Array
from edgeproof.notes import Note
from edgeproof.planning import routes
from edgeproof.progress import no_progress
from edgeproof.schema.record import (
    EDITION,
    Checked,
    Continued,
    Forced,
    Opened,
    Prompted,
    Referenced,
    Tasked,
    Tokenized,
)
from edgeproof.variants.converter import NotMade
from edgeproof.variants.llama import Llama
from edgeproof.worker import scratch
from edgeproof.worker.generation import HIGHEST_KL, log_probabilities
from edgeproof.worker.messages import Call, FailedEvent, Job, OutputsEvent, Tensors

# The most places of a passage that are compared, which bounds the memory for their logits.
PREFILL_PLACES, DECODE_PLACES = 128, 64
GREEDY_PROMPT, GREEDY_TOKENS = 24, 24
# A timed step is held to this many of the likeliest classes that it gave when it was checked.
SKETCHED_CLASSES = 32
# Above this, the copy of a quantized GGUF file is in fp16, which halves it.
MOST_FP32_PARAMETERS = 10**9
# Converters pad a vocabulary by up to about this share.
PADDING = 0.02


class GenerationChecks:
    def __init__(self, context: Context, feed: TextFeed) -> None:
        self.context, self.group, self.feed = context, context.group, feed
        self.number, self.judged = self.group.number, self.group.plan.trial != "timing"
        first = feed.prompt - 1 if any(map(gives_only_last, self.group.models)) else 0
        places = [*_spread(first, feed.prompt, PREFILL_PLACES), *_spread(feed.prompt, self._length, DECODE_PLACES)]
        self.places = np.array(places if self.judged else [], np.int32)
        # By variant, the job of its reference, for as long as that runs.
        self.references: dict[int, Job] = {}
        # By row, the likeliest classes of each step of the first passage, and their log-probabilities.
        self.sketches: dict[int, Tensors] = {}
        # By row, and under None the baseline's reference's.
        self._greedy: dict[int | None, list[int]] = {}

    @property
    def _length(self) -> int:
        return self.feed.prompt + self.feed.new

    def run(self) -> None:
        context, feed = self.context, self.feed
        drop_unfit(context)
        for row, each in context.alive.items():
            if not routes.runtimes()[each.route.runtime].decodes or each.route.streams > 1:
                what = "Streams" if each.route.streams > 1 else f"The runtime {each.route.runtime}"
                context.fail(row, "unsupported", f"{what} cannot carry a cache. With --shape, one step is measured.")
        reading = f"teacher forcing, on passages of {feed.prompt} tokens at once and then {feed.new} one by one"
        context.writer.add(
            Prompted(self.number, feed.prompt, feed.new),
            Tasked(self.number, 0, "language-model", reading=reading, edition=EDITION),
        )
        if self.judged and context.alive:
            for variant, found in feed.tokenizer_differences().items():
                context.writer.add(Tokenized(self.number, variant, *found))
            self._open_references()
        for sample in range(feed.count):
            context.progress(f"Checking {self.group.name}", sample / feed.count)
            self._check(sample)
        self._record_continuations()
        for variant, model in enumerate(self.group.models):
            for note in model.notes:
                context.note_variant(variant, note)
        context.reference_files.close()
        context.closing.close()
        context.writer.add(Checked(self.number))

    # The references: each file's own weights in float, on plain kernels.

    def _open_references(self) -> None:
        variants = sorted({0, *(each.variant for each in self.context.alive.values())})
        folder = Path(self.context.closing.enter_context(scratch.folder()))
        self.context.progress("Making float copies for the references", 0)
        with ThreadPoolExecutor(2) as pool:
            copies = list(pool.map(lambda variant: self._float_copy(variant, folder), variants))
        for variant, copy in zip(variants, copies, strict=True):
            model = self.group.models[variant]
            route, kernels = format_of(model).references()[0]
            if model.gguf:
                local = llama_route(self.group.plan)
                route = replace(route, python=local.python, options=route.options | local.options)
            job = generation_job(self.group, self.feed, f"{self.number}/reference {variant}", variant, route)
            job["spec"]["exact"] = True
            try:
                if isinstance(copy, NoExactCopy):
                    raise copy
                exact = copy or self.context.reference_files.copy_for(model, route)
            except NoExactCopy as error:
                self._lose_reference(variant, str(error))
                continue
            if exact:
                job["spec"] |= {"path": str(exact.path), "data_folder": str(exact.data_folder or "") or None}
                job["bytes"] = max(job["bytes"], exact.path.stat().st_size)
                kernels += f", with {' and '.join(exact.changes)}"
            self.references[variant] = job
            self.context.writer.add(Referenced(self.number, variant, route, kernels, True))

    def _float_copy(self, variant: int, folder: Path) -> ExactCopy | NoExactCopy | None:
        model = self.group.models[variant]
        if not model.gguf or model.precision == "fp32":
            return None
        large = (model.parameters or 0) > MOST_FP32_PARAMETERS and "16" not in model.precision
        copy, precision = folder / f"{variant}.gguf", "fp16" if large else "fp32"
        try:
            with Llama(llama_route(self.group.plan), no_progress) as llama:
                llama.call("", "convert", None, path=model.path, out=str(copy), precision=precision)
        except (NotMade, Refusal) as error:
            said = in_one_line(error) if isinstance(error, Refusal) else str(error)
            return NoExactCopy(f"Its float copy could not be made in {folder.parent}, which TMPDIR sets. {said}")
        return ExactCopy(copy, ["its weights in float"])

    def _lose_reference(self, variant: int, reason: str) -> None:
        self.references.pop(variant, None)
        self.context.writer.add(Referenced(self.number, variant, None, "nothing", False))
        name = Path(self.group.models[variant].path).name
        self.context.note(None, Note("reference-fallback", f"{name} has no reference. {reason}"))

    # One passage.

    def _with_call(self, job: Job, sample: int, prompt: int, continues: bool) -> Job:
        (tokens,) = self.feed.sample(sample)[0]
        if not self.judged:  # Only to learn its placement.
            tokens, prompt = tokens[:, :2], 1
        greedy = self._greedy_lengths if continues and not sample and not self.group.plan.is_searching else (0, 0)
        inputs = [tokens, np.array(prompt), self.places, np.array(greedy)]
        return job | {"calls": [{"inputs": inputs, "reset": True}], "timeout": 4 * job["timeout"]}

    @property
    def _greedy_lengths(self) -> tuple[int, int]:
        return min(GREEDY_PROMPT, self.feed.prompt), min(GREEDY_TOKENS, self.feed.new)

    def _reference_prompt(self, variant: int) -> int:
        """Return how much of a passage a reference takes at once: all, so that it shares no cache with a candidate.

        A file that scales its values by the largest of a pass is another function in each, and gets the candidates'.
        """
        model = self.group.models[variant]
        return self.feed.prompt if "dynamic" in model.precision or gives_only_last(model) else self._length

    def _rounding_probe(self, trusted: dict[int, Job]) -> tuple[int, Job | None]:
        """Return a GGUF variant, and its reference with an fp16 cache. That shows how much the model minds rounding."""
        if (variant := next((k for k in trusted if self.group.models[k].gguf), None)) is None:
            return 0, None
        job = trusted[variant]
        calls: list[Call] = [{"inputs": [*job["calls"][0]["inputs"][:3], np.array((0, 0))], "reset": True}]
        spec = job["spec"] | {"options": job["spec"]["options"] | {"cache": "f16"}}
        return variant, job | {"key": f"{self.number}/rounding", "spec": spec, "calls": calls}

    def _check(self, sample: int) -> None:
        context, more = self.context, sample + 1 < self.feed.count
        if not context.alive:
            return
        trusted = {
            variant: self._with_call(job, sample, self._reference_prompt(variant), not variant)
            for variant, job in self.references.items()
        }
        probed, probe = self._rounding_probe(trusted)
        on_trial = {}
        for row, each in context.alive.items():
            job = generation_job(self.group, self.feed, f"{self.number}/{row}", each.variant, each.route)
            on_trial[row] = self._with_call(job, sample, self.feed.prompt, True) | {"placement": not sample}
        hosts: dict[Host, list[Job]] = {context.home: [], context.host: []}
        # The longest first, so that no core is left waiting at the end.
        by_size = sorted(on_trial.values(), key=lambda job: -job["bytes"])
        hosts[context.host] += by_size if self.judged or not sample else ()
        hosts[context.home] += [*trusted.values(), *filter(None, [probe])]
        replies = {
            key: each for host, jobs in hosts.items() for key, each in _replies(host, jobs, more and self.judged)
        }
        tokens, expected = self.feed.sample(sample)[0][0][0], dict[int, Array]()
        for variant, job in trusted.items():
            reply = replies.pop(job["key"])
            if isinstance(found := _distributions(reply), str):
                self._lose_reference(variant, found)
                continue
            expected[variant] = found
            if variant and 0 in expected:
                self._compare("precision", variant, sample, tokens, expected[0], found)
            elif not variant:
                self._keep_greedy(None, reply)
        if probe and probed in expected and not isinstance(found := _distributions(replies.pop(probe["key"])), str):
            self._compare("rounding", probed, sample, tokens, expected[probed], found)
        for row, job in on_trial.items():
            if job["key"] in replies:
                self._take(row, sample, tokens, replies.pop(job["key"]), expected)
            else:
                context.writer.add(Forced(self.number, "runtime", row, sample))

    def _take(
        self, row: int, sample: int, tokens: Array, reply: OutputsEvent | FailedEvent, expected: dict[int, Array]
    ) -> None:
        if reply["event"] == "failed":
            self.context.fail(row, reply["status"], reply["message"])
            return
        if not sample and not self._open(row, reply):
            return
        variant, found = self.group.candidates[row].variant, _distributions(reply)
        self._keep_greedy(row, reply)
        if isinstance(found, str):
            self.context.writer.add(Forced(self.number, "runtime", row, sample, fault=found))
            return
        if not sample and len(found) == len(self.places):
            self.sketches[row] = self._sketch(found)
        if variant in expected:
            self._compare("runtime", row, sample, tokens, expected[variant], found)
        else:
            self.context.writer.add(Forced(self.number, "runtime", row, sample))
        if variant and 0 in expected:
            self._compare("overall", row, sample, tokens, expected[0], found)

    def _open(self, row: int, reply: OutputsEvent) -> bool:
        candidate = self.group.candidates[row]
        placement = self.context.placements[row] = placement_of(self.group, candidate.variant, candidate.route, reply)
        if idle := why_idle(candidate.route, placement):
            self.context.fail(row, "unsupported", idle)
            return False
        self.context.peak_bytes[row] = reply["peak_bytes"]
        self.context.writer.add(Opened(row, runtime_of(reply), reply["python"], placement, None))
        return True

    def _compare(
        self,
        kind: Literal["runtime", "precision", "overall", "rounding"],
        subject: int,
        sample: int,
        tokens: Array,
        expected: Array,
        found: Array,
    ) -> None:
        classes = min(expected.shape[1], found.shape[1])
        if len(found) != len(expected) or classes < (1 - PADDING) * max(expected.shape[1], found.shape[1]):
            fault = f"It has {found.shape[1]:,} logits for a token, and not {expected.shape[1]:,}."
            self.context.writer.add(Forced(self.number, kind, subject, sample, fault=fault))
            return
        kl, same, surprise = [], [], []
        for place, p, q in zip(self.places.tolist(), expected[:, :classes], found[:, :classes], strict=True):
            likely = np.exp(p, dtype=np.float64)
            # The last two terms cancel the rounding of the sums.
            value = likely @ (p - q) - likely.sum() + np.exp(q, dtype=np.float64).sum()
            kl.append(min(max(float(value), 0), HIGHEST_KL))
            same.append(bool(p[q.argmax()] == p.max()))
            surprise += [float(p[each] - q[each]) for each in tokens[place + 1 : place + 2] if each < classes]
        self.context.writer.add(Forced(self.number, kind, subject, sample, self.places.tolist(), kl, same, surprise))

    def _sketch(self, found: Array) -> Tensors:
        most = min(SKETCHED_CLASSES, found.shape[1] - 1)
        classes, values = np.full((self.feed.new, most), -1), np.zeros((self.feed.new, most), np.float32)
        for place, row in zip(self.places - self.feed.prompt, found, strict=True):
            if place >= 0:
                classes[place] = np.argpartition(-row, most)[:most]
                values[place] = row[classes[place]]
        return [classes, values]

    # Greedy continuations, for people to read.

    def _keep_greedy(self, row: int | None, reply: OutputsEvent | FailedEvent) -> None:
        if reply["event"] == "outputs" and (outputs := reply["outputs"][0]) and outputs[1].size:
            self._greedy[row] = outputs[1].tolist()

    def _record_continuations(self) -> None:
        if None not in self._greedy:
            return
        prompt, first = self.feed.sample(0)[0][0][0, : self._greedy_lengths[0]].tolist(), self._greedy[None]
        shared = [next((k for k, token in enumerate(ids) if token != first[k]), None) for ids in self._greedy.values()]
        classes = vocabulary_size(self.group.models[0]) or math.inf
        # With the prompt, since a tokenizer may drop a space at the start.
        rows = [[*prompt, *(token for token in ids if token < classes)] for ids in self._greedy.values()]
        starts = [[*prompt, *first[:count]] for count in shared]
        opening, *texts = self.feed.vocabularies[0].decode([prompt, *rows, *starts])
        for k, (row, count) in enumerate(zip(self._greedy, shared, strict=True)):
            text, same = texts[k][len(opening) :], texts[len(rows) + k][len(opening) :]
            self.context.writer.add(Continued(self.number, row, opening, text, count, len(same)))


def _spread(start: int, end: int, most: int) -> list[int]:
    """Return at most this many places from `start` to before `end`, with the last among them."""
    return sorted({round(each) for each in np.linspace(end - 1, start, min(most, end - start))})


def _replies(host: Host, jobs: Sequence[Job], more: bool) -> Iterator[tuple[str, OutputsEvent | FailedEvent]]:
    """Yield each job's reply by its key. Only the keys that were given count, so a board answers for no reference."""
    keys, ahead = {job["key"] for job in jobs}, dict[str, Tensors]()
    for event in host.agent.check(jobs=list(jobs), more=more) if jobs else ():
        if event["event"] == "large outputs":
            ahead[event["key"]] = list(event["outputs"])
        elif event["key"] in keys:
            if event["event"] == "outputs" and event["key"] in ahead:
                event["outputs"] = [ahead.pop(event["key"])]
            yield event["key"], event


def _distributions(reply: OutputsEvent | FailedEvent) -> Array | str:
    """Return a reply's log-probabilities, or a sentence on why it has none."""
    if reply["event"] == "failed":
        return reply["message"]
    outputs = reply["outputs"][0]
    assert outputs is not None
    logits, outputs[0] = outputs[0], np.empty(0)
    if logits.ndim != 2 or logits.dtype.kind != "f":
        return "Its logits are no rows of numbers."
    if logits.size and not np.isfinite(logits.max(-1)).all():
        return "Its logits hold NaN or infinity."
    return log_probabilities(logits) if logits.size else logits
