"""One model request: encode, send, read the stream, build the reply, retry and pace."""
