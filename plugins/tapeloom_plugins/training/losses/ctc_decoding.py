"""Reading labels out of one row of a CTC model's logits, (time, classes)."""

import numpy as np

import tapeloom as tl


def best_path(logits: tl.Array, blank: int) -> list[int]:
    """Return the labels that the likeliest alignment spells."""
    path = logits.argmax(axis=1)
    return [int(label) for label in path[(path != blank) & (np.diff(path, prepend=-1) != 0)]]


def prefix_search(logits: tl.Array, blank: int, beam: int) -> list[int]:
    """Return the likeliest labels found by keeping `beam` prefixes after each frame.

    A prefix has two scores, the log-sums over its alignments that end in a blank and in a label.
    The logits need no softmax, which would move all of a frame's scores alike.
    """
    # Prefixes are numbered nodes of a tree, so that a frame's cost does not grow with their length.
    parents, labels = [-1], [blank]
    children: dict[tuple[int, int], int] = {}

    def extended(prefix: int, label: int) -> int:
        if children.setdefault((prefix, label), len(labels)) == len(labels):
            parents.append(prefix)
            labels.append(label)
        return children[prefix, label]

    prefixes, in_blank, in_label = [0], np.zeros(1), np.full(1, -np.inf)
    for frame in logits:
        last, either = [labels[prefix] for prefix in prefixes], np.logaddexp(in_blank, in_label)
        grown = either[:, None] + frame
        grown[np.arange(len(last)), last] = in_blank + frame[last]  # A repeat needs a blank first.
        grown[:, blank] = -np.inf
        in_blank, in_label = either + frame[blank], in_label + frame[last]
        places = {prefix: place for place, prefix in enumerate(prefixes)}
        for prefix, place in places.items():
            if parents[prefix] in places:  # Growing the parent gives a prefix that is here already.
                same = places[parents[prefix]], labels[prefix]
                in_label[place], grown[same] = np.logaddexp(in_label[place], grown[same]), -np.inf

        in_blank = np.concatenate([in_blank, np.full(grown.size, -np.inf)])
        in_label = np.concatenate([in_label, grown.ravel()])
        scores = np.logaddexp(in_blank, in_label)
        best = np.argsort(-scores, kind="stable")[: np.clip((scores > -np.inf).sum(), 1, beam)]
        sources, added = np.divmod(best - len(prefixes), len(frame))
        prefixes = [
            prefixes[place] if source < 0 else extended(prefixes[source], int(label))
            for place, source, label in zip(best, sources, added, strict=True)
        ]
        in_blank, in_label = in_blank[best], in_label[best]

    found, prefix = [], prefixes[0]
    while prefix:
        found.append(labels[prefix])
        prefix = parents[prefix]
    return found[::-1]
