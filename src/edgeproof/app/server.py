"""The app's HTTP endpoints."""

import zipfile
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from edgeproof.analysis.naming import group_name
from edgeproof.api import ExportFormat, export
from edgeproof.app import form
from edgeproof.app.fields import FIELDS, in_page_terms
from edgeproof.app.guard import Guard
from edgeproof.app.library import Library
from edgeproof.app.offers import Document, Sample, Unusable, Variant
from edgeproof.app.runs import Runs
from edgeproof.app.uploads import TooLarge, without_storage
from edgeproof.app.views import run_view
from edgeproof.app.winners import winners
from edgeproof.checks.tasks import TASKS
from edgeproof.errors import Refusal, in_one_line
from edgeproof.formats.downloads.cache import is_remote
from edgeproof.schema import store
from edgeproof.worker import scratch

MOST_JSON_BYTES = 1 << 20
MOST_LISTED = 100
DOWNLOADS: dict[str, tuple[ExportFormat, str]] = {
    "result.json": ("json", "application/json"),
    "rows.csv": ("csv", "text/csv"),
    "calls.csv": ("calls", "text/csv"),
}
REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def _body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MOST_JSON_BYTES:
            raise HTTPException(413, "The request is too large. Tick fewer files.")
    return body


def _zipped(name: str, files: list[Path], folder: Path) -> Response:
    with ExitStack() as stack:
        place = Path(stack.enter_context(scratch.folder()), "files.zip")
        with store.writing(place.parent), zipfile.ZipFile(place, "w", strict_timestamps=False) as archive:
            for file in dict.fromkeys(files):
                archive.write(file, file.relative_to(folder))
        return FileResponse(place, filename=name, background=BackgroundTask(stack.pop_all().close))


class App:
    def __init__(self, library: Library, runs: Runs) -> None:
        self.library, self.runs = library, runs

    def guarded(self, token: str) -> Guard:
        paths = [
            Route("/state", self.state),
            Route("/uploads/{batch}/{name:path}", self.upload, methods=["PUT"]),
            Route("/uploads/{batch}", self.register, methods=["POST"]),
            Route("/addresses", self.address, methods=["POST"]),
            Route("/remove", self.remove, methods=["POST"]),
            Route("/previews/{sample:int}/{percent:int}", self.preview),
            Route("/command", self.command, methods=["POST"]),
            Route("/runs", self.start, methods=["POST"]),
            Route("/stop", self.stop, methods=["POST"]),
            Route("/runs/{run}", self.view),
            Route("/runs/{run}/resume", self.resume, methods=["POST"]),
            Route("/runs/{run}/winners/{row:int}/{part}", self.winner),
            Route("/runs/{run}/{file}", self.download),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
        ]
        expected = (Refusal, msgspec.DecodeError, UnicodeError, FileNotFoundError, HTTPException, ClientDisconnect)
        handlers = dict.fromkeys((*expected, Exception), self._problem)
        return Guard(Starlette(routes=[Mount(f"/{token}", routes=paths)], exception_handlers=handlers), token)

    def _words(self, message: str) -> str:
        return in_page_terms(without_storage(message, self.runs.home))

    def _problem(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _json({"problem": error.detail}, error.status_code)
        if isinstance(error, FileNotFoundError):
            return _json({"problem": "There is no such run or file. It may have been moved or deleted."}, 404)
        if isinstance(error, Refusal):
            return _json({"problem": self._words(in_one_line(error))}, 413 if isinstance(error, TooLarge) else 400)
        if isinstance(error, msgspec.DecodeError | UnicodeError | ClientDisconnect):
            return _json({"problem": "The app cannot read what was sent. Reload the page, and try again."}, 400)
        return _json({"problem": "The app has a bug here. The terminal of `edgeproof serve` has the details."}, 500)

    def state(self, request: Request) -> Response:
        job, names = self.runs.job, self.runs.names()[:MOST_LISTED]
        unusable = self.library.all(Unusable).values()
        return _json(
            {
                "variants": list(self.library.all(Variant).values()),
                "samples": list(self.library.all(Sample).values()),
                "documents": list(self.library.all(Document).values()),
                "unusable": [replace(each, problem=self._words(each.problem)) for each in unusable],
                "routes": form.choices(),
                "fields": [asdict(field) | {"commands": field.commands} for field in FIELDS.values()],
                "tasks": list(TASKS),
                "runs": names,
                "run_states": {name: self.runs.state(name) for name in names},
                "running": job.folder.name if job and job.running else None,
                "most_upload_bytes": self.library.uploads.most_bytes,
            }
        )

    async def upload(self, request: Request) -> Response:
        batch, name = request.path_params["batch"], request.path_params["name"]
        await self.library.uploads.save(batch, name, int(request.headers.get("content-length", "0")), request.stream())
        return _json({})

    def register(self, request: Request) -> Response:
        problems, remarks = self.library.register(self.library.uploads.batch(request.path_params["batch"]))
        return _json({"problems": [self._words(problem) for problem in problems], "remarks": remarks})

    async def address(self, request: Request) -> Response:
        address = msgspec.json.decode(await _body(request), type=str).strip()
        if not is_remote(address):
            raise Refusal("An address starts with hf: or https://.", "Add a file from this machine with the button.")
        try:
            await run_in_threadpool(self.library.add_address, address)
        except Refusal as refusal:
            return _json({"problems": [self._words(in_one_line(refusal))]})
        return _json({"problems": []})

    async def remove(self, request: Request) -> Response:
        keys = msgspec.json.decode(await _body(request), type=list[int])
        self.runs.require_idle("A run is in progress, and may need the file.")
        await run_in_threadpool(self.library.remove, keys)
        return _json({})

    def preview(self, request: Request) -> Response:
        sample = self.library.all(Sample).get(request.path_params["sample"])
        if sample is None or sample.kind == "other":
            raise FileNotFoundError
        return Response(self.library.preview(sample, min(request.path_params["percent"], 99)), media_type="image/jpeg")

    async def command(self, request: Request) -> Response:
        return _json({"command": str(form.request_of(*form.read_form(await _body(request)), self.library))})

    async def start(self, request: Request) -> Response:
        chosen, values = form.read_form(await _body(request))
        asked = form.request_of(chosen, values, self.library)
        name = group_name(asked.models) + {"run": "", "tune": "-tuned", "convert": "-converted"}[asked.command]
        return _json({"name": self.runs.start(asked, name, chosen.keep_inputs)})

    def resume(self, request: Request) -> Response:
        self.runs.resume(name := request.path_params["run"])
        return _json({"name": name})

    def stop(self, request: Request) -> Response:
        if self.runs.job:
            self.runs.job.stop()
        return _json({})

    def view(self, request: Request) -> Response:
        return _json(run_view(request.path_params["run"], self.runs, self.library))

    def winner(self, request: Request) -> Response:
        """Serve a winning "model", with its weights if they are apart, or "all" that came with it."""
        name, row, part = (request.path_params[key] for key in ("run", "row", "part"))
        found = winners(self.runs.result(name), self.runs.folder(name), self.library)
        winner = next((each for each in found if each.row == row), None)
        if winner is None or part not in ("model", "all"):
            raise FileNotFoundError
        winner.require_unchanged()
        files = winner.model_files + (winner.extras if part == "all" else [])
        if len(files) == 1:
            return FileResponse(winner.file, filename=winner.file.name, media_type="application/octet-stream")
        return _zipped(f"{winner.file.stem}-{winner.variant.format}.zip", files, winner.file.parent)

    def download(self, request: Request) -> Response:
        name, file = request.path_params["run"], request.path_params["file"]
        if file == store.REPORT:
            page = export(self.runs.result(name), "html")
            return Response(page, media_type="text/html", headers={"Content-Security-Policy": REPORT_POLICY})
        if file in DOWNLOADS:
            kind, media_type = DOWNLOADS[file]
            text = export(self.runs.result(name), kind)
            return Response(text, media_type=media_type, headers={"Content-Disposition": "attachment"})
        if file != "inputs.zip" or not (saved := self.runs.inputs(name)):
            raise FileNotFoundError
        return _zipped(file, saved, saved[0].parent)
