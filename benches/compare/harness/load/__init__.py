"""Clients. Each raises `Fault` unless every reply was right."""
