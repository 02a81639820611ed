"""The cluster's permission to test, and its record of locks."""
