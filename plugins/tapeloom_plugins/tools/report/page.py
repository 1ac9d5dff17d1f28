"""Reading a run, and writing its report as one HTML file."""

import os
from importlib import resources
from pathlib import Path

import attrs
from markupsafe import Markup

import tapeloom as tl
from tapeloom.extend import atomic_write, import_extra, model_from_snapshot, read_snapshot, upgrade
from tapeloom.internal import shareable
from tapeloom_plugins.formats.runs.outputs import check_output
from tapeloom_plugins.tasks.shared.curves import kept_step
from tapeloom_plugins.tools.report import sections
from tapeloom_plugins.tools.report.graph import ROW_HEIGHT, graph
from tapeloom_plugins.tools.report.markup import tag

# Everything is inside the file, so the browser can be told to fetch and run nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@attrs.frozen
class Report:
    """A saved model, with what is known of its progress and of the step that was `kept`."""

    path: Path
    model: tl.Model
    steps: int | None
    history: list[dict[str, float]]
    kept: int | None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a run folder's newest checkpoint, or a file."""
        snapshot = read_snapshot(path)
        # A few samples are quicker to run than to compile.
        model = model_from_snapshot(snapshot, backend="numpy")
        shown, model.metadata = model.metadata.get("report"), shareable(model.metadata)
        shown = shown if isinstance(shown, dict) else {}
        if Path(path).is_dir():  # Only a run folder's page draws single rows.
            for key in shown.keys() & {"forecast", "scatter"}:
                model.metadata["report"][key] = shown[key]
        kept: int | None
        if "trainer" in snapshot:
            progress = (snapshot := upgrade(snapshot))["trainer"]["progress"]
            steps, history, kept = progress["steps"], progress["history"], kept_step(snapshot)
        else:
            steps, history, kept = None, shown.get("history", []), shown.get("kept_step")
            if history and "forecast" in model.metadata:
                kept = min(history, key=lambda record: record["validation_loss"])["step"]
        return cls(Path(path), model, steps, history, kept)

    def write(self, out: str | os.PathLike[str] | None) -> Path:
        """Write the page, by default inside the folder or beside the file."""
        import_extra("matplotlib", "plot", "A report")
        path = self.path
        usual = path / "report.html" if path.is_dir() else f"{path}.html"
        target = Path(usual if out is None else out)
        if target.suffix.lower() not in (".html", ".htm"):  # It could be the model's own file.
            raise tl.UsageError(f"A report's name must end in .html, but got {str(target)!r}.")
        check_output(target)
        page = self._page()
        with atomic_write(target) as file:
            file.write(page.encode(errors="replace"))
        return target

    def _page(self) -> str:
        try:
            cards = [*sections.data(self.model), *sections.task(self.model)]
            cards.append(sections.learning(self.history, self.kept, self.model))
            notes = list(sections.notes(self.model))
        except tl.TapeloomError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise tl.FileError(
                f"In {self.path}, metadata['report'] is not in the form for a report: {error!r}."
            ) from error
        name = self.path.resolve().name
        facts = [f"{self.model.parameters.flat.size:,} parameters", self.model.dtype.name]
        facts += [] if self.steps is None else [f"{self.steps:,} steps"]
        style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", **{"http-equiv": "Content-Security-Policy", "content": _POLICY}),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"{name}: Tapeloom report"),
            tag("style", Markup(f":root {{ --row: {ROW_HEIGHT}px; }}\n{style}")),
        )
        header = tag("header", tag("h1", name), tag("p", " · ".join(facts)))
        body = tag("body", tag("main", header, *cards, graph(self.model), *notes))
        return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def write_report(path: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write one self-contained HTML page about a run folder or a model file, and return its path.

    By default it is `report.html` in the folder, or the file's name plus `.html`.
    """
    return Report.read(path).write(out)
