"""Chooses steps, tiles, threads and scratch files within a memory limit. It only computes, and opens no file."""
