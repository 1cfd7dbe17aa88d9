"""A release: one model in several sizes, in a folder that is ready for the Hub."""
