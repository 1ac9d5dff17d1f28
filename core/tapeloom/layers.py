"""Every plugin's layers, by name. Type checkers see the built-in ones."""

from typing import TYPE_CHECKING

from tapeloom._registry import registry as _registry

if TYPE_CHECKING:
    from tapeloom_plugins.basic.activation import Activation as Activation
    from tapeloom_plugins.basic.dropout import Dropout as Dropout
    from tapeloom_plugins.basic.embedding import Embedding as Embedding
    from tapeloom_plugins.basic.flatten import Flatten as Flatten
    from tapeloom_plugins.basic.joining import Add as Add
    from tapeloom_plugins.basic.joining import Concatenate as Concatenate
    from tapeloom_plugins.dense.layer import Dense as Dense
    from tapeloom_plugins.recurrent.gru import GRU as GRU
    from tapeloom_plugins.recurrent.lstm import LSTM as LSTM
    from tapeloom_plugins.recurrent.rnn import RNN as RNN
else:
    __getattr__, __dir__ = _registry.namespace("layers")
