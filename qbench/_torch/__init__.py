"""Where qbench meets torch: its operators, their gradients, and the private APIs that it relies on."""
