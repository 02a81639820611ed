"""The last minutes of each GPU's decode."""
