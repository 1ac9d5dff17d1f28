"""Finding the kernel or exporter that a hook gives for that class alone.

A class is known by the distribution and the name under which it is registered, so a subclass or
another package's class of the same name is a different class. A hook's key picks one:

- `"Name"` is the plugin's own class of that name. If it has none, it is the class of the only
  third party that has one.
- `"distribution/Name"` is that distribution's class.

A built-in class takes only a built-in's offer. So a model of built-ins loads no third party,
and computes the same whatever is installed.
"""

import re
from typing import Any

import tapeloom as tl
from tapeloom.extend import registry

_BUILT_IN = "tapeloom"
_KINDS = ("layers", "activations", "losses")


def find_for_class(hook: str, provider: str, name: str) -> Any:
    """Return what `tapeloom_<hook>` gives for the class `provider:name`, or None.

    Among several offers, one made through `tl.register` wins, and then the provider's own.
    """
    if provider == _BUILT_IN:
        offers = registry.entries(hook, third_party=False)
        return next((offer.load() for offer in offers if offer.name == name), None)

    owners = {entry.provider for k in _KINDS for entry in registry.entries(k) if entry.name == name}
    unambiguous = owners - {_BUILT_IN} == {provider}
    claims = [
        offer
        for offer in registry.entries(hook)
        if offer.provider != _BUILT_IN
        and (
            _spells_out(offer.name, provider, name)
            or (offer.name == name and (offer.provider == provider or unambiguous))
        )
    ]
    # Only an installed plugin has a version.
    registered = {plugin.provider for plugin in registry.plugins() if not plugin.version}
    claims = [claim for claim in claims if claim.provider in registered] or claims
    claims = [claim for claim in claims if claim.provider == provider] or claims
    if len(claims) > 1:
        listed = " and ".join(f"{claim.name!r} from {claim.provider}" for claim in claims)
        raise tl.PluginError(
            f"tapeloom_{hook} must give one thing for '{provider}:{name}', but gives {listed}. "
            "Keep one, and remove the others or list them in TAPELOOM_DISABLE_PLUGINS."
        )
    return claims[0].load() if claims else None


def _spells_out(key: str, provider: str, name: str) -> bool:
    """Whether a key is `provider/name`, in any spelling of the distribution that pip takes."""
    distribution, _, wanted = key.partition("/")
    return wanted == name and re.sub(r"[-_.]+", "-", distribution).lower() == provider
