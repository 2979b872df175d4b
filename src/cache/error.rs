use crate::upstream;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    /// The name leads to no configured registry.
    #[error("{0}")]
    Unrouted(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    LoginRequired(String),
    /// The request was admitted for a public repository, and must be judged again.
    #[error("the repository has just turned private; try again")]
    TurnedPrivate,
    #[error("{0}; try again shortly")]
    Unavailable(&'static str),
    /// An image cannot be kept as asked.
    #[error("{0}")]
    Unfit(String),
    #[error("the mirror's disk failed: {0}")]
    Disk(String),
}

impl Error {
    pub const TOO_MANY_LOOKUPS: Self = Self::Unavailable("too many lookups are waiting for an upstream");
    pub const TOO_MANY_DOWNLOADS: Self = Self::Unavailable("the mirror is at limits.downloads");
    pub const INTERRUPTED: Self = Self::Unavailable("the work was interrupted");

    /// Whether the upstream said for certain that there is no such thing.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Upstream(error) if error.is_absence())
    }

    /// Whether nothing was learned, so that what is cached is still the best answer.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Upstream(_) | Self::Unavailable(_) | Self::Disk(_)) && !self.is_absence()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Disk(error.to_string())
    }
}
