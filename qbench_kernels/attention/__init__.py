"""Where tokens meet: attention over a KV cache, and the recurrent convolution and gated delta rule."""
