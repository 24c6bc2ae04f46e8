"""One emitter for each kind of output. Emitters return text and touch no disk."""
