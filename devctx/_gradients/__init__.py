"""Calling and differentiating a function of one framework from another."""
