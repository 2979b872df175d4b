"""The servers under test and their upstream."""
