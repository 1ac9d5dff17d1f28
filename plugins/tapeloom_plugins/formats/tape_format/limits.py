"""What a file may hold. Saving applies the same limits, so whatever saves also loads."""

import msgpack

INDEX_BYTES = 512 * 2**20
METADATA_BYTES = 100 * 2**20
NESTING = 100
NODES = 1_000_000


def check_sections(sections: dict[str, object], index_bytes: int) -> None:
    """Raise `ValueError` if a snapshot, in its encoded form, is over a limit."""
    graph = sections.get("graph")
    nodes = graph.get("nodes") if isinstance(graph, dict) else None
    if isinstance(nodes, list) and len(nodes) > NODES:
        raise ValueError(f"the graph has {len(nodes):,} nodes, over the limit of {NODES:,}")
    if index_bytes > METADATA_BYTES:
        size = len(msgpack.packb(sections.get("metadata")))
        if size > METADATA_BYTES:
            raise ValueError(
                f"'metadata' takes {size:,} bytes, over the limit of {METADATA_BYTES:,} "
                "(arrays do not count)"
            )


def check_index_size(size: int) -> None:
    """Raise `ValueError` if the index is over its limit."""
    if size > INDEX_BYTES:
        raise ValueError(f"the index takes {size:,} bytes, over the limit of {INDEX_BYTES:,}")
