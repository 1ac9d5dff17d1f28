"""Deciding whether a graph can run in chunks of time, and rewriting it so that it does.

| Modules, in reading order | Job |
|---|---|
| `specs`, `timing`, `declarations` | where time is in each value, and how its places lie |
| `carriers`, `counting` | the layers that carry state between chunks |
| `tracing`, `rephrasing` | putting a graph in the terms that the rules know |
| `rewriting`, `windows`, `following` | the rules, and one pass over the graph with them |
| `lengths`, `rows`, `stepping`, `plan`, `planning` | a graph for whole hops, with its state |
| `running`, `stream` | running a plan to predict |
| `scoring`, `carried_state`, `learning` | running it to train |
"""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "Stream": tl.Lazy(f"{__name__}.stream:Stream"),
        "LearningStream": tl.Lazy(f"{__name__}.learning:LearningStream"),
        "CarriedState": tl.Lazy(f"{__name__}.carried_state:CarriedState"),
    }
