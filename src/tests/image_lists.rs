//! Finding images in lists and Kubernetes documents.
