"""The comparison benchmark: `rows` puts `load` on `servers` inside a `lab`."""
