//! Keeps credentials out of logs, errors and the admin API.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use schemars::JsonSchema;
use serde::Deserialize;

/// Text that cannot be printed by accident.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Compares in constant time.
    pub fn matches(&self, offered: &[u8]) -> bool {
        aws_lc_rs::constant_time::verify_slices_are_equal(self.0.as_bytes(), offered).is_ok()
    }
}

impl TryFrom<String> for Secret {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() { Err("this cannot be empty") } else { Ok(Self(text)) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

/// Stars out URL passwords and the values of credential-like keys. Every byte keeps its offset, so
/// positions in the text stay valid.
pub fn mask(text: &str) -> Cow<'_, str> {
    #[expect(clippy::expect_used, reason = "the pattern is fixed")]
    static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r#"(?ix)
              (://[^/\s:@]*:) ([^/\s]+) (@)
            | ((?:pass\w*|token|secret|authorization|api[-_]?key)"?(?::\ +|=)["']?) ([^\s$\{="'][^\r\n,&\}]*) ()"#,
        )
        .expect("a valid pattern")
    });
    CREDENTIAL.replace_all(text, |found: &Captures<'_>| {
        let (_, [before, secret, after]) = found.extract();
        format!("{before}{}{after}", "*".repeat(secret.len()))
    })
}

/// Whether a header of this name carries a credential.
pub fn is_credential_header(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["authorization", "cookie", "token", "secret", "password", "api-key", "api_key", "apikey"]
        .iter()
        .any(|word| name.ends_with(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_credentials_and_nothing_else() {
        assert_eq!(mask("url: amqp://app:p@ss@host/%2f"), "url: amqp://app:****@host/%2f");
        assert_eq!(mask("{ password: abc, user: x }"), "{ password: ***, user: x }");
        assert_eq!(mask("http://h:80/a?token=abc&b=1"), "http://h:80/a?token=***&b=1");
        assert_eq!(mask("token: '${TOKEN}'"), "token: '${TOKEN}'");
    }
}
