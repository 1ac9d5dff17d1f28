"""One reader for tables as people save them. Importing it needs no extra; reading needs pandas.

A CSV file is decoded and then cut into rows of text by `splitting`; `workbook` gives such rows for
an xlsx file. `layout` finds the table among the rows, with `profile` and `headers`. `columns` looks
a column up by name, `text_columns` and `number_columns` convert it, and `table` decides whether it
holds numbers, dates or text. `wide` turns a row for each series into a row for each value.
"""

from tapeloom_plugins.tasks.table_files.options import ReadingOptions, reading_options
from tapeloom_plugins.tasks.table_files.reader import read_table
from tapeloom_plugins.tasks.table_files.table import Table
from tapeloom_plugins.tasks.table_files.writing import write_csv

__all__ = ["ReadingOptions", "Table", "read_table", "reading_options", "write_csv"]
