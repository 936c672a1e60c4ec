//! Whole files, in local folders, over SFTP and over HTTP: the `watch` source, the `upload` sink, and
//! the work of the `download` stage. Files are streamed, and get their name only once they are whole.

mod download;
mod local;
mod location;
#[cfg(feature = "sftp")]
mod sftp;
#[cfg(feature = "sftp")]
mod ssh;
mod upload;
mod watch;

pub use download::Downloader;
pub use location::{Access, SshOptions};
pub use upload::UploadOptions;
pub use watch::WatchOptions;

use crate::clock::Time;
use crate::units::KIB;

const CHUNK: usize = 256 * KIB;
/// Of files that are still being written. They are also hidden.
const PARTIAL_PREFIX: &str = ".humpyard-";

/// A file's size and time of change.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Stamp {
    size: u64,
    modified: Time,
}

/// The same for each try, so that the next one clears away what a crash has left.
fn partial_name(name: &[u8]) -> String {
    format!("{PARTIAL_PREFIX}{:016x}.part", xxhash_rust::xxh3::xxh3_64(name))
}
