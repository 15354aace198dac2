"""How a state dict holds torch's own GRU, LSTM and RNN. The layers write this form, and the importer reads it."""

TORCH_GATES = {"gru": "rzh", "lstm": "ifgo", "rnn": "h"}  # in the order in which they are stacked
TORCH_PREFIXES = {"weight_ih": "W_", "weight_hh": "U_", "bias_ih": "b_i", "bias_hh": "b_h"}  # of each tensor's symbols
# A layer whose options leave no trace in its weights has one more key, such as `grukit_options(reset_after=False)`.
OPTIONS_PREFIX = "grukit_options("
UNLIKE_TORCH = "grukit"  # release 0.1.0 marked such a layer only with this entry in the state dict's metadata
