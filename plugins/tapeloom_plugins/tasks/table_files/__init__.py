"""One reader for tables as people save them. Importing it needs no extra; reading needs pandas.

A file passes through `decoding` and `splitting` (or `workbook`), which give rows of text, and
then `layout`, which finds the table among them. `Table` types a column when it is asked for.
"""

from tapeloom_plugins.tasks.table_files.options import ReadingOptions, reading_options
from tapeloom_plugins.tasks.table_files.reader import read_table
from tapeloom_plugins.tasks.table_files.table import Table
from tapeloom_plugins.tasks.table_files.writing import write_csv

__all__ = ["ReadingOptions", "Table", "read_table", "reading_options", "write_csv"]
