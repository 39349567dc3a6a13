"""The private kinds of layer, and which of torch's and transformers' modules each stands for."""
