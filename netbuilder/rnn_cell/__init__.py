"""Recurrent cells and layers: Caffe2's `rnn_cell`. Sequences have the shape (time, batch, features)."""

from netbuilder.rnn_cell.base import RNNCell
from netbuilder.rnn_cell.cells import (
    BasicRNNCell,
    LayerNormLSTMCell,
    LayerNormMILSTMCell,
    LSTMCell,
    LSTMInitializer,
    MILSTMCell,
)
from netbuilder.rnn_cell.layers import (
    LSTM,
    MILSTM,
    BasicRNN,
    GetLSTMParamNames,
    InitFromLSTMParams,
    LayerNormLSTM,
    LayerNormMILSTM,
)
from netbuilder.rnn_cell.wrappers import DropoutCell, MultiRNNCell, MultiRNNCellInitializer, UnrolledCell

__all__ = [
    "LSTM",
    "MILSTM",
    "BasicRNN",
    "BasicRNNCell",
    "DropoutCell",
    "GetLSTMParamNames",
    "InitFromLSTMParams",
    "LSTMCell",
    "LSTMInitializer",
    "LayerNormLSTM",
    "LayerNormLSTMCell",
    "LayerNormMILSTM",
    "LayerNormMILSTMCell",
    "MILSTMCell",
    "MultiRNNCell",
    "MultiRNNCellInitializer",
    "RNNCell",
    "UnrolledCell",
]
