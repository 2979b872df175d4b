//! Reading OCI image layout tars.
