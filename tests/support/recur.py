"""Made-up `.net` files, and recur's forward pass written plainly on its own padded arrays."""

import numpy as np

from tapeloom_plugins.formats.recur.container import write_records

ACTIVATIONS = {
    1: lambda z: z,
    2: lambda z: np.sqrt(z + 1) - 1,
    3: np.log1p,
    4: lambda z: np.tanh(z + 1),
    5: lambda z: min(z, 20),
}


def pad(size):
    return (size + 3) // 4 * 4


def make_net(version=10, inputs=3, units=6, outputs=2, bias=1, bottom=0, seed=0, **changes):
    """Return a net's values by prefixed key. Every weight is random, padding included."""
    random = np.random.default_rng(seed)
    i_size, h_size, o_size = pad(bias + units + inputs), pad(bias + units), pad(outputs)

    def weights(*shape):
        return random.normal(0.05, 0.35, shape).astype("<f4")

    sizes = {"i": i_size, "h": h_size, "o": o_size, "ih": i_size * h_size, "ho": h_size * o_size}
    sizes |= {"input": inputs, "hidden": units, "output": outputs}
    net = {"save_format_version": version} | {f"net.{k}_size": v for k, v in sizes.items()}
    net |= {"net.generation": 77, "net.flags": 3, "net.rng": np.arange(4, dtype="<u8") + 2**63}
    net |= {"net.ih_weights": weights(i_size, h_size), "net.ho_weights": weights(h_size, o_size)}
    net |= {"bptt.depth": 5, "bptt.index": 1, "bptt.learn_rate": 2**-7, "bptt.momentum": 0.75}
    net["bptt.momentum_weight"] = 0.5
    added = {"bptt.ho_scale": (2, 0.5), "bptt.min_error_factor": (3, 1e-11)}
    added |= {"net.presynaptic_noise": (9, 0.0), "net.activation": (10, 1)}
    net |= {key: value for key, (since, value) in added.items() if version >= since}
    if version < 7:
        net["net.bias"] = bias
    if bottom:
        shape = pad(bias + bottom), pad(inputs)
        layer = {"input_size": bottom, "output_size": inputs, "i_size": shape[0]}
        layer |= {"o_size": shape[1], "learn_rate_scale": 0.25, "weights": weights(*shape)}
        net |= {f"bottom_layer.{key}": value for key, value in layer.items()}
    return net | {f"net.{key}": value for key, value in changes.items()}


def write_net(path, net):
    """Write the values that are not None, without prefixes before version 4."""
    version, records = net["save_format_version"], {}
    bare = isinstance(version, int) and 0 <= version < 4
    for key, value in net.items():
        if value is not None and (key, version) != ("save_format_version", 0):
            dtype = {int: "<i4", float: "<f4"}.get(type(value))
            raw = value if isinstance(value, bytes) else np.asarray(value, dtype).tobytes()
            records[key.rpartition(".")[2] if bare else key] = raw
    with open(path, "wb") as file:
        write_records(records, file)
    return path


def soft_clip(vector, limit):
    ratio = vector.sum() / limit
    return vector * (2 * ratio / (1 + ratio**2 * (0.99 + ratio**2 / 100)) if ratio > 1 else 1)


def run_net(net, sequence):
    version, bias, units = (
        net["save_format_version"],
        net.get("net.bias", 1),
        net["net.hidden_size"],
    )
    activation, cycles = (
        ACTIVATIONS[net.get("net.activation", 1)],
        net.get("net.clockwork_cycles", 0),
    )
    hidden, outputs = np.zeros(net["net.h_size"]), []
    for time, x in enumerate(sequence):
        if "bottom_layer.weights" in net:
            x = np.r_[[1] * bias, x] @ net["bottom_layer.weights"][: bias + len(x)]
            x = (np.maximum(x, 0) if version == 10 else x)[: net["net.input_size"]]
        joined = np.r_[[1] * bias, hidden[bias : bias + units], x]
        joined = soft_clip(joined, (4 if version < 8 else 16) * net["net.i_size"])
        sums = joined @ net["net.ih_weights"][: len(joined)]
        if cycles > 1:
            computed = pad(min(cycles, (time & -time).bit_length()) * len(hidden) // cycles)
            sums[computed:] = hidden[computed:]
        sums -= 1e-4 if version < 6 else 0
        hidden = np.array([activation(z) if z > 0 else 0.0 for z in sums])
        if version < 8:
            hidden = soft_clip(hidden, 16 * len(hidden))
        hidden[:bias], hidden[bias + units :] = 1, 0
        outputs.append((hidden @ net["net.ho_weights"])[: net["net.output_size"]])
    return np.array(outputs)
