//! `${VAR}`, `${VAR:-default}` and `${file:PATH}`.

use std::borrow::Cow;
use std::collections::HashMap;

/// The variables that settings are filled from.
#[derive(Clone, Default)]
pub struct Settings(HashMap<String, String>);

impl Settings {
    pub fn from_environment() -> Self {
        let text = |os: std::ffi::OsString| os.into_string().ok();
        std::env::vars_os().filter_map(|(name, value)| text(name).zip(text(value))).collect()
    }

    /// Fills in every setting, once: a value that itself contains `${` stays as it is.
    pub fn fill<'a>(&self, text: &'a str) -> Result<Cow<'a, str>, String> {
        if !text.contains("${") {
            return Ok(text.into());
        }
        let (mut filled, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            if let Some(before) = before.strip_suffix('$') {
                filled.extend([before, "${"]);
                rest = after;
                continue;
            }
            let (setting, after) =
                after.split_once('}').ok_or("`${` is not closed; write `$${` for a literal")?;
            filled.extend([before, &self.value(setting)?]);
            rest = after;
        }
        Ok((filled + rest).into())
    }

    fn value(&self, setting: &str) -> Result<String, String> {
        if setting.contains("${") {
            return Err("settings cannot be nested".into());
        }
        let (name, default) = setting
            .split_once(":-")
            .map_or((setting, None), |(name, default)| (name, Some(default)));
        let value = if let Some(path) = name.strip_prefix("file:") {
            std::fs::read_to_string(path)
                .map(|text| text.trim_end_matches(['\r', '\n']).to_owned())
                .map_err(|error| format!("cannot read `{path}`: {error}"))
        } else if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(format!("`{name}` is not a variable name; write `${{NAME:-default}}`"));
        } else {
            self.0.get(name).cloned().ok_or_else(|| {
                format!("`{name}` is not set; set it, or give a default: `${{{name}:-value}}`")
            })
        };
        match default {
            Some(default) if value.as_ref().map_or(true, String::is_empty) => Ok(default.into()),
            _ => value,
        }
    }
}

impl FromIterator<(String, String)> for Settings {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        Self(variables.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(text: &str) -> Result<String, String> {
        let variables = [("A", "1"), ("EMPTY", ""), ("TRICKY", "${A}")];
        let settings: Settings = variables.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        settings.fill(text).map(Cow::into_owned)
    }

    #[test]
    fn fills_once_with_defaults_and_literals() {
        let filled = fill("${A} ${B:-b:c} ${EMPTY:-e} $${A} ${TRICKY} $5");
        assert_eq!(filled.unwrap(), "1 b:c e ${A} ${A} $5");
    }

    #[test]
    fn an_unset_variable_is_named() {
        assert!(fill("${NOPE}").unwrap_err().contains("`NOPE` is not set"));
    }

    #[test]
    fn a_file_loses_its_final_line_break() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "s3cret\r\n").unwrap();
        assert_eq!(fill(&format!("${{file:{}}}", file.path().display())).unwrap(), "s3cret");
    }
}
