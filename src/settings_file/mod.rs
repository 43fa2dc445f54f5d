//! Reads the TOML files that people write: policy files, and the command line's profiles.

mod policy;

use std::io::{self, Read};
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::ambient;

const MAX_BYTES: u64 = 1 << 20;

/// A mistake in a file. It displays with its line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Mistake(String);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Mistake(#[from] Mistake),
}

impl From<ReadError> for io::Error {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Io(error) => error,
            ReadError::Mistake(mistake) => Self::new(io::ErrorKind::InvalidData, mistake),
        }
    }
}

/// Reads a file as UTF-8 or, if its byte order mark says so, as UTF-16, which PowerShell writes.
pub(crate) fn read(path: &Path) -> Result<String, ReadError> {
    let mut bytes = Vec::new();
    ambient::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Mistake("the file is larger than 1 MiB".into()).into());
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(offset) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| is_malformed) {
        let why = format!("this is not {}; save the file as UTF-8", encoding.name());
        return Err(mistake_at(&text, offset, &why).into());
    }
    Ok(text.into_owned())
}

/// Calls `take` with each top-level setting but `version`, which must be `version`.
pub(crate) fn parse(
    text: &str,
    version: u64,
    mut take: impl FnMut(Setting<'_>) -> Result<(), Mistake>,
) -> Result<(), Mistake> {
    let text = text.trim_start_matches('\u{feff}');
    let table = DeTable::parse(text).map_err(|error| {
        mistake_at(text, error.span().unwrap_or_default().start, error.message())
    })?;
    let (found, others): (Vec<_>, Vec<_>) =
        in_order(text, table.get_ref()).into_iter().partition(|setting| setting.key == "version");
    // The version says what the other keys mean, so a mistake in it is reported first.
    let why = format!("the version is missing; begin with `version = {version}`");
    let found = found.first().ok_or_else(|| mistake_at(text, 0, &why))?;
    match found.number()? {
        number if number == version => others.into_iter().try_for_each(&mut take),
        other => {
            Err(found.mistake(&format!("version {other} is unknown; this release reads {version}")))
        }
    }
}

fn in_order<'a>(text: &'a str, table: &'a DeTable<'a>) -> Vec<Setting<'a>> {
    let settings = table.iter().map(|(key, value)| Setting {
        text,
        key: key.get_ref(),
        key_start: key.span().start,
        value,
    });
    let mut settings: Vec<_> = settings.collect();
    settings.sort_by_key(|setting| setting.key_start);
    settings
}

fn mistake_at(text: &str, offset: usize, why: &str) -> Mistake {
    let index = text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    // A no-break space looks like a space, and the parser's own message does not name it.
    let has_nbsp = text.lines().nth(index).is_some_and(|line| line.contains('\u{a0}'));
    let advice = if has_nbsp { "; retype the no-break space on this line" } else { "" };
    Mistake(format!("line {}: {why}{advice}", index + 1))
}

/// A key with its value, or with one item of its list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting<'a> {
    pub(crate) key: &'a str,
    key_start: usize,
    value: &'a Spanned<DeValue<'a>>,
    /// The whole file.
    text: &'a str,
}

impl<'a> Setting<'a> {
    /// A mistake in the value.
    pub(crate) fn mistake(&self, why: &str) -> Mistake {
        mistake_at(self.text, self.value.span().start, why)
    }

    /// A mistake in the key.
    pub(crate) fn misplaced(&self, why: &str) -> Mistake {
        mistake_at(self.text, self.key_start, why)
    }

    pub(crate) fn unknown(&self, known: &str) -> Mistake {
        self.misplaced(&format!("unknown key {:?}; the keys are {known}", self.key))
    }

    fn expected(&self, what: &str) -> Mistake {
        self.mistake(&format!("expected {what}, not this {}", self.value.get_ref().type_str()))
    }

    pub(crate) fn flag(&self) -> Result<bool, Mistake> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub(crate) fn number(&self) -> Result<u64, Mistake> {
        let integer = self.value.get_ref().as_integer();
        integer
            .and_then(|integer| u64::from_str_radix(integer.as_str(), integer.radix()).ok())
            .ok_or_else(|| self.expected("a whole number from 0 to 2^64 - 1"))
    }

    /// A string. `what` names it in an error, as in "a path in quotes".
    pub(crate) fn string(&self, what: &str) -> Result<&'a str, Mistake> {
        self.value.get_ref().as_str().ok_or_else(|| self.expected(what))
    }

    /// A string, or the digits of a decimal number.
    #[cfg(feature = "cli")]
    pub(crate) fn word(&self) -> Result<&'a str, Mistake> {
        match self.value.get_ref() {
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str()),
            DeValue::Float(number) => Ok(number.as_str()),
            _ => self.string("text in quotes, or a decimal number"),
        }
    }

    pub(crate) fn list<T>(
        &self,
        item: impl Fn(Self) -> Result<T, Mistake>,
    ) -> Result<Vec<T>, Mistake> {
        let items =
            self.value.get_ref().as_array().ok_or_else(|| self.expected("a list in brackets"))?;
        items.iter().map(|value| item(Self { value, ..*self })).collect()
    }

    /// The settings in a table, in the order of the file. `None` if the value is no table.
    #[cfg(feature = "cli")]
    pub(crate) fn table(&self) -> Option<Vec<Self>> {
        self.value.get_ref().as_table().map(|table| in_order(self.text, table))
    }
}
