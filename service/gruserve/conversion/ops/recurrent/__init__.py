"""GRU, LSTM and SimpleRNN of every era, as one op that runs forwards over [batch, time, features]."""

from gruserve.conversion.ops.recurrent import layers as layers
