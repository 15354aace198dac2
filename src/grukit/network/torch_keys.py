"""How a state dict holds torch's own GRU, LSTM and RNN. The layers write this form, and the importer reads it."""

TORCH_GATES = {"gru": "rzh", "lstm": "ifgo", "rnn": "h"}  # in the order in which they are stacked
TORCH_PREFIXES = {"weight_ih": "W_", "weight_hh": "U_", "bias_ih": "b_i", "bias_hh": "b_h"}  # of each tensor's symbols
UNLIKE_TORCH = "grukit"  # in a module's metadata: its keys may be those of torch's layer, but its function is not
