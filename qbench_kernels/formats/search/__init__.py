"""Encoders that formats share. Each reads what it needs from a format's Scheme, and names none."""
