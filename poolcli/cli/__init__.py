"""The command line: argument parsing, messages and progress. It contains no pooling logic."""
