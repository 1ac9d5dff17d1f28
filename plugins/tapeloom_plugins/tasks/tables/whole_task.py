"""`TableModel.predict` as an ONNX file, from raw columns to labels or numbers."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.whole_task import TaskFile, Value, concatenate, stack, where
from tapeloom_plugins.tasks.shared.onnx_dates import day_of_year
from tapeloom_plugins.tasks.table_files import onnx_columns
from tapeloom_plugins.tasks.table_files.categories import indices
from tapeloom_plugins.tasks.tables.columns import Column
from tapeloom_plugins.tasks.tables.features import Features
from tapeloom_plugins.tasks.tables.schema import Schema


def write(model: tl.Model, file: TaskFile) -> None:
    """Write an input for each column, and the outputs `prediction` and `probabilities`."""
    schema = Schema.of(model)
    features, target, parts = schema.features, schema.target, list[Value]()
    for column in schema.columns:
        dtype = onnx_columns.float_for(*features.ramps[:2, features.sources == len(parts)])
        parts += _values(file, column, dtype, schema)
    inputs = {model.graph.inputs[0].name: _encoded(features, stack(parts, axis=1))}
    outputs = file.network(model, inputs)[0]
    if not target.classes:
        numbers = outputs[:, 0].astype("float64") * target.scale + target.mean
        dtype = onnx_columns.float_for(target.mean, target.scale)
        file.output("prediction", numbers.astype(dtype), ["rows"], f"Each {target.name!r}.")
        return
    labels = np.array(target.labels, object if isinstance(target.labels[0], str) else None)
    chosen = outputs.constant(labels, labels.dtype)[outputs.argmax()]
    file.output("prediction", chosen, ["rows"], f"The likeliest {target.name!r}.")
    file.output(
        "probabilities",
        outputs.apply("Softmax").astype("float32"),
        ["rows", len(labels)],
        "In the order of `classes` in the metadata.",
    )
    file.metadata["classes"] = labels.tolist()


def _values(file: TaskFile, column: Column, dtype: str, schema: Schema) -> list[Value]:
    """Add a column's input, and return what `Column.read` does."""
    name = column.name
    if column.kind == "number":
        return [onnx_columns.number_input(file, name, schema.dialect, dtype)]
    if column.kind == "date":
        days = file.input(name, "float64", "Seconds since 1970 in UTC, with NaN for none.") / 86_400
        return [days, day_of_year(days // 1) + days % 1, (days // 1 + 3) % 7, days % 1]
    spellings, table = onnx_columns.spellings_table(name, column.categories, schema.dialect)
    codes = zip(spellings, indices(table, name, column.categories), strict=True)
    known = {text: code for text, code in codes if not np.isnan(code)}
    return [onnx_columns.text_input(file, name).look_up(known, np.nan)]


def _encoded(features: Features, values: Value) -> Value:
    """Return what `Features.encode` does. Each part is 0 where its value is NaN."""
    counts, (offsets, scales, lows, highs) = features.categories, features.ramps
    means = np.split(features.means, np.cumsum([len(features.sources), counts.sum()]))
    parts = []
    if len(features.sources):
        numbers = values[:, features.sources]
        ramps = ((numbers - offsets) / scales).clip(lows, highs).astype("float32")
        parts.append(where(numbers.is_nan(), 0, ramps - means[0]))
    if counts.any():
        codes = values.astype("float32")[:, np.repeat(np.arange(len(counts)), counts)]
        chosen = codes.equals(np.concatenate([np.arange(count) for count in counts]))
        parts.append(where(codes.is_nan(), 0, chosen.astype("float32") - means[1]))
    if len(features.gappy):
        parts.append(values[:, features.gappy].is_nan().astype("float32") - means[2])
    return concatenate(parts, axis=1)
