"""Metadata conventions that several formats share: attributes, CF, affines and BIDS sidecars."""
