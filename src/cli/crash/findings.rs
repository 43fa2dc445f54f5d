//! Groups failing states by cause, and prints them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use crate::Sandbox;
use crate::exec::Output;
use crate::tools::one_line;
use serde_json::{Value, json};

/// How many of a failing command's last lines are shown.
const SHOWN_LINES: usize = 8;

/// The kinds of loss or fault behind a failure, each as a call and a generalized path.
pub(super) type LossKinds = BTreeSet<String>;

pub(super) struct FailedCheck {
    /// The lower, the simpler: the number of changes that were lost, and the order of the search.
    pub(super) rank: (usize, usize),
    /// What happened, in lines.
    pub(super) account: String,
    /// The same, as the fields of a JSON object.
    pub(super) details: Value,
    pub(super) tree: Sandbox,
    /// What the workload had printed.
    pub(super) printed: Vec<u8>,
    pub(super) verdict: FailedCommand,
}

/// The command that went wrong.
pub(super) struct FailedCommand {
    pub(super) command: &'static str,
    pub(super) output: Output,
}

impl FailedCommand {
    fn last_lines(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&[&*self.output.stdout, &self.output.stderr].concat())
            .into_owned();
        let mut lines: Vec<_> = text
            .lines()
            .rev()
            .take(SHOWN_LINES)
            .map(|line| line.chars().take(300).collect())
            .collect();
        lines.reverse();
        lines
    }
}

impl std::fmt::Display for FailedCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the {} failed ({})", self.command, self.output.status)?;
        self.last_lines().iter().try_for_each(|line| write!(f, "\n  | {}", one_line(line)))
    }
}

/// Replaces each word that holds a digit, as in a hash or a sequence number, so that like files have one name.
pub(super) fn generalize(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let words = text.split_inclusive(|c: char| !c.is_alphanumeric()).map(|piece| {
        let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric());
        let is_serial = word.contains(|c: char| c.is_ascii_digit());
        if is_serial { format!("*{}", &piece[word.len()..]) } else { piece.to_owned() }
    });
    words.collect()
}

#[derive(Default)]
pub(super) struct Findings {
    pub(super) checked: usize,
    pub(super) failed: usize,
    /// The number of failures with each exact cause, and the simplest of them.
    by_cause: BTreeMap<LossKinds, (usize, FailedCheck)>,
}

pub(super) struct Group {
    count: usize,
    pub(super) simplest: FailedCheck,
}

impl Findings {
    pub(super) fn add(&mut self, outcome: Option<(LossKinds, FailedCheck)>) {
        self.checked += 1;
        let Some((cause, failure)) = outcome else { return };
        self.failed += 1;
        let entry = match self.by_cause.remove(&cause) {
            Some((count, known)) => (count + 1, std::cmp::min_by_key(known, failure, |it| it.rank)),
            None => (1, failure),
        };
        self.by_cause.insert(cause, entry);
    }

    /// Takes the groups, simplest first. A failure belongs to the first group whose losses are among its own.
    pub(super) fn take_groups(&mut self) -> Vec<Group> {
        let mut all = Vec::from_iter(std::mem::take(&mut self.by_cause));
        all.sort_by_key(|(cause, (_, failure))| (cause.len(), failure.rank));
        let mut groups = Vec::<(LossKinds, Group)>::new();
        for (cause, (count, simplest)) in all {
            match groups.iter_mut().find(|(known, _)| !known.is_empty() && known.is_subset(&cause))
            {
                Some((_, group)) => group.count += count,
                None => groups.push((cause, Group { count, simplest })),
            }
        }
        groups.into_iter().map(|(_, group)| group).collect()
    }

    pub(super) fn to_text(&self, groups: &[Group], is_exhaustive: bool) -> String {
        let mut text = String::new();
        for (number, Group { count, simplest }) in (1..).zip(groups) {
            let FailedCheck { account, verdict, .. } = simplest;
            _ = writeln!(
                text,
                "Cause {number}, in {count} of the states. The simplest:\n{account}\n{verdict}\n"
            );
        }
        let extent = if is_exhaustive { "all that the model allows" } else { "a sample" };
        format!("{text}{} of {} states failed ({extent})\n", self.failed, self.checked)
    }

    pub(super) fn to_json(&self, groups: &[Group], is_exhaustive: bool) -> Value {
        let causes = groups.iter().map(|Group { count, simplest }| {
            let (mut cause, status) = (simplest.details.clone(), &simplest.verdict.output.status);
            cause["states"] = (*count).into();
            cause["account"] = simplest.account.as_str().into();
            cause["failed"] = json!({
                "command": simplest.verdict.command,
                "code": status.code(),
                "signal": status.signal(),
                "timed_out": status.timed_out(),
                "output": simplest.verdict.last_lines().join("\n"),
            });
            cause
        });
        let causes = Vec::from_iter(causes);
        json!({ "checked": self.checked, "failed": self.failed, "exhaustive": is_exhaustive, "causes": causes })
    }
}
