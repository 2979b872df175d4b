"""The programs around pullthru in an end-to-end test, one to a file."""
