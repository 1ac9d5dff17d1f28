"""Classification and regression on tables, and the reader of files as people save them."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {
        "ReadingOptions": tl.Lazy("tapeloom_plugins.tasks.table_files:ReadingOptions"),
        "TableModel": tl.Lazy(f"{__name__}.model:TableModel"),
        "TableRecipe": tl.Lazy(f"{__name__}.recipe:TableRecipe"),
    }


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "shareable_table": tl.Lazy(f"{__name__}.scores:shareable"),
        "whole_task_table": tl.Lazy(f"{__name__}.whole_task:write"),
    }


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"table": tl.Lazy(f"{__name__}.commands:table")}
