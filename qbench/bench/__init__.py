"""Records of measurements, and the machines that made them."""
