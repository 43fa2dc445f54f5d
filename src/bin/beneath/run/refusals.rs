//! The summary of what a command was refused.

use std::path::Path;

use beneath::Access;
use beneath::exec::{ExitStatus, Refusal};

use super::hint::word;

const MAX_LINES: usize = 8;

/// A line for each of the first few, those by a rule first.
pub(crate) fn summary(status: &ExitStatus) -> Vec<String> {
    // Programs probe the system's folders as they start, and mostly do without.
    let is_probe = |refusal: &&Refusal| {
        let in_system = ["/etc", "/proc", "/sys"].iter().any(|top| refusal.path().starts_with(top));
        in_system && matches!(refusal.missing_grant(), Some((Access::Read, _)))
    };
    let (probes, mut shown): (Vec<_>, Vec<_>) = status.refusals().iter().partition(is_probe);
    if shown.is_empty() && !status.success() {
        shown = probes;
    }
    shown.sort_by_key(|refusal| refusal.missing_grant().is_some());
    let more = shown.len().saturating_sub(MAX_LINES) as u64 + status.refusals_omitted();
    let lines = shown.into_iter().take(MAX_LINES).map(line);
    lines
        .chain((more > 0).then(|| format!("and {more} more refusals; --audit FILE records them")))
        .collect()
}

fn line(refusal: &Refusal) -> String {
    let remedy = refusal.missing_grant().and_then(|(access, path)| {
        if access == Access::Write && ["/tmp", "/var/tmp"].map(Path::new).contains(&path) {
            let shared = path.display();
            return Some(format!(
                "; have it use $TMPDIR, or share the host's with --write {shared}"
            ));
        }
        let flag = if access == Access::Read { "--read" } else { "--write" };
        Some(format!("; {flag} {} would allow it", word(path)?))
    });
    let for_host = || {
        Some(format!("; --allow-host {} would allow it", word(refusal.missing_host()?.as_ref())?))
    };
    format!("refused {refusal}{}", remedy.or_else(for_host).unwrap_or_default())
}
