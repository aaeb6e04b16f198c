"""The fused LSTM and GRU cells, which only CUDA has a kernel for.

Each forward returns a workspace that only its own backward reads.
"""

import torch


def with_bias(gates, bias):
    return gates if bias is None else gates + bias


def lstm(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = with_bias(from_input, input_bias) + with_bias(from_hidden, hidden_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    admit, forget, new, emit = admit.sigmoid(), forget.sigmoid(), new.tanh(), emit.sigmoid()
    next_cell = forget * cell + admit * new
    return emit * next_cell.tanh(), next_cell, torch.cat([admit, forget, new, emit], 1)


def lstm_backward(d_hidden, d_cell, cell, next_cell, workspace, has_bias):
    admit, forget, new, emit = workspace.chunk(4, 1)
    d_hidden, d_cell = (torch.zeros_like(cell) if d is None else d for d in (d_hidden, d_cell))
    squashed = next_cell.tanh()
    d_cell = d_cell + d_hidden * emit * (1 - squashed**2)
    parts = [
        d_cell * new * admit * (1 - admit),
        d_cell * cell * forget * (1 - forget),
        d_cell * admit * (1 - new**2),
        d_hidden * squashed * emit * (1 - emit),
    ]
    d_gates = torch.cat(parts, 1)
    return d_gates, d_cell * forget, d_gates.sum(0) if has_bias else None


def gru(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = with_bias(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], 1)


def gru_backward(d_hidden, workspace, has_bias):
    reset, update, new, hidden, hidden_new = workspace.chunk(5, 1)
    d_new = d_hidden * (1 - update) * (1 - new**2)
    d_update = d_hidden * (hidden - new) * update * (1 - update)
    d_reset = d_new * hidden_new * reset * (1 - reset)
    d_gates = [torch.cat([d_reset, d_update, last], 1) for last in (d_new, d_new * reset)]
    return *d_gates, d_hidden * update, *(d.sum(0) if has_bias else None for d in d_gates)


FUSED_CELLS = {
    "_thnn_fused_lstm_cell": lstm,
    "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
    "_thnn_fused_gru_cell": gru,
    "_thnn_fused_gru_cell_backward": gru_backward,
}
