//! Errors as text.

/// An error with its causes, for libraries whose own message is only "request failed".
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut texts: Vec<_> = std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect();
    texts.dedup_by(|cause, outer| outer.contains(cause.as_str()));
    texts.join(": ")
}
