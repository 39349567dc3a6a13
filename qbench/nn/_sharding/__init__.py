"""Packed layers that are split over several processes."""
