//! `file`.

mod scan;
mod sink;
mod source;

pub use sink::FileSinkOptions;
pub use source::FileSourceOptions;

fn endpoint(path: &str) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    format!("the file {}", absolute.display())
}
