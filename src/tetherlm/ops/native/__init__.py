"""CPU twins of the plain operations, in C. They are compiled for this processor if it has a compiler."""
