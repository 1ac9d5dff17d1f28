"""Whole jobs, from a user's file to a trained model."""
