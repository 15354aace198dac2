"""Files of Keras 2 and 3. Reading them needs h5py, but not Keras."""
