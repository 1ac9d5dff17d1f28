"""Character-level language models: training, scoring and sampling, and the demo."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {
        "TextModel": tl.Lazy(f"{__name__}.model:TextModel"),
        "TextRecipe": tl.Lazy(f"{__name__}.recipe:TextRecipe"),
    }


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {"whole_task_text": tl.Lazy(f"{__name__}.whole_task:write")}


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {
        "text": tl.Lazy(f"{__name__}.commands:text"),
        "demo": tl.Lazy(f"{__name__}.demo:demo"),
    }
