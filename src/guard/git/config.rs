//! Reading git's configuration files, and telling which of their keys are harmless.

use std::fmt;

use gix_config::parse::{EventRef, Events};

/// One `key = value` of a configuration file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Setting {
    /// The section name. Both `section` and `name` are in lower case.
    pub(crate) section: String,
    pub(crate) subsection: Option<Vec<u8>>,
    pub(crate) name: String,
    pub(crate) value: Vec<u8>,
}

/// Keys that name no program and no file, whatever their value. `section.*.name` takes any
/// subsection, and a `*` at the end takes any name.
const HARMLESS: &str = "
    advice.* am.keepcr am.threeway apply.whitespace author.email author.name
    branch.autosetupmerge branch.autosetuprebase branch.sort branch.*.description
    branch.*.gh-merge-base branch.*.merge branch.*.rebase branch.*.vscode-merge-base
    checkout.defaultremote checkout.guess checkout.workers color.* color.*.* column.*
    commit.cleanup commit.gpgsign commit.status commit.verbose committer.email committer.name
    core.abbrev core.autocrlf core.bare core.bigfilethreshold core.checkstat core.commentchar
    core.commitgraph core.compression core.eol core.filemode core.fscache core.fsync
    core.ignorecase core.logallrefupdates core.longpaths core.loosecompression
    core.multipackindex core.precomposeunicode core.preloadindex core.quotepath
    core.repositoryformatversion core.safecrlf core.sharedrepository core.sparsecheckout
    core.sparsecheckoutcone core.splitindex core.symlinks core.trustctime core.untrackedcache
    core.warnambiguousrefs core.whitespace
    diff.algorithm diff.colormoved diff.context diff.ignoresubmodules diff.mnemonicprefix
    diff.noprefix diff.renamelimit diff.renames diff.submodule
    extensions.objectformat extensions.preciousobjects extensions.relativeworktrees
    extensions.worktreeconfig feature.*
    fetch.fsckobjects fetch.parallel fetch.prune fetch.prunetags fetch.recursesubmodules
    fetch.unpacklimit fetch.writecommitgraph
    gc.auto gc.autodetach gc.autopacklimit gc.packrefs gc.pruneexpire gc.reflogexpire
    gc.reflogexpireunreachable gc.writecommitgraph
    grep.linenumber grep.patterntype http.postbuffer i18n.commitencoding i18n.logoutputencoding
    index.skiphash index.sparse index.threads index.version init.defaultbranch
    lfs.repositoryformatversion lfs.*.access lfs.*.locksverify
    log.abbrevcommit log.date log.decorate log.follow log.showsignature
    maintenance.auto maintenance.autodetach
    merge.autostash merge.conflictstyle merge.ff merge.log merge.renamelimit merge.renames
    pack.compression pack.depth pack.threads pack.window pack.windowmemory
    pull.ff pull.rebase push.autosetupremote push.default push.followtags
    rebase.autosquash rebase.autostash rebase.updaterefs
    receive.denydeletes receive.denynonfastforwards
    remote.*.fetch remote.*.followremotehead remote.*.gh-resolved remote.*.mirror
    remote.*.partialclonefilter remote.*.promisor remote.*.prune remote.*.push
    remote.*.skipdefaultupdate remote.*.skipfetchall remote.*.tagopt
    rerere.autoupdate rerere.enabled safe.directory status.*
    submodule.active submodule.recurse submodule.*.active submodule.*.branch
    submodule.*.fetchrecursesubmodules submodule.*.ignore submodule.*.shallow
    tag.forcesignannotated tag.gpgsign tag.sort transfer.fsckobjects
    uploadpack.allowanysha1inwant uploadpack.allowfilter uploadpack.allowreachablesha1inwant
    user.email user.name user.signingkey user.useconfigonly
";

/// Keys whose value is a remote's name or a URL.
const URLS: &str = "
    branch.*.pushremote branch.*.remote extensions.partialclone remote.pushdefault
    remote.*.pushurl remote.*.url submodule.*.url
";

/// Keys that are harmless only with the listed values.
const HARMLESS_VALUES: &[(&str, &[&str])] = &[
    ("core.fsmonitor", &["false", ""]),
    ("core.hookspath", &["/dev/null"]),
    ("extensions.refstorage", &["files", "reftable"]),
    // `updateInstead` makes a push check files out, perhaps into the git directory itself.
    ("receive.denycurrentbranch", &["false", "ignore", "refuse", "true", "warn"]),
    ("submodule.*.update", &["checkout", "merge", "none", "rebase"]),
];

/// The URL schemes that git supports itself. For any other scheme, git runs the program
/// `git-remote-SCHEME`.
const SCHEMES: &[&str] = &["file", "ftp", "ftps", "git", "git+ssh", "http", "https", "ssh"];

/// Parses a configuration file into its settings. The error says why the file is malformed.
pub(crate) fn parse(text: &[u8]) -> Result<Vec<Setting>, String> {
    // Git ends a subsection or a value at a NUL, and the parser does not.
    if text.contains(&0) {
        return Err("it holds a NUL byte".into());
    }
    let events = Events::from_bytes(text, None)
        .map_err(|error| format!("line {} is malformed", error.line_number()))?;
    let lower = |name: &[u8]| String::from_utf8_lossy(name).to_ascii_lowercase();
    let (mut settings, mut next, mut raw) = (Vec::new(), Setting::default(), Vec::new());
    for event in events.iter() {
        match event {
            EventRef::SectionHeader { name, subsection_name, .. } => {
                // Git reads `[a.b "c"]` as the section `a` with the subsection `b.c`.
                let name = lower(name);
                let (section, dotted) = name.split_once('.').unzip();
                let parts = dotted.map(str::as_bytes).into_iter();
                let parts: Vec<_> = parts.chain(subsection_name.map(|name| &**name)).collect();
                next.subsection = (!parts.is_empty()).then(|| parts.join(&b'.'));
                next.section = section.unwrap_or(&name).to_owned();
            }
            EventRef::SectionValueName(name) => next.name = lower(name),
            EventRef::ValueNotDone(part) => raw.extend_from_slice(part),
            EventRef::Value(end) | EventRef::ValueDone(end) => {
                raw.extend_from_slice(end);
                let value = gix_config::value::normalize(&std::mem::take(&mut raw)).to_vec();
                settings.push(Setting { value, ..next.clone() });
            }
            _ => {}
        }
        // Each `Setting` holds a copy of the section and subsection names, so long names could take
        // far more memory than the file's size.
        if next.section.len() + next.subsection.as_ref().map_or(0, Vec::len) > 1024 {
            return Err("a section's name is over 1,024 bytes".into());
        }
    }
    Ok(settings)
}

impl Setting {
    /// Whether the key is one of `patterns`, which are written as in [`HARMLESS`].
    pub(super) fn is(&self, patterns: &str) -> bool {
        patterns.split_ascii_whitespace().any(|pattern| {
            let rest = pattern.strip_prefix(&*self.section).and_then(|it| it.strip_prefix('.'));
            let name = match self.subsection {
                Some(_) => rest.and_then(|rest| rest.strip_prefix("*.")),
                None => rest,
            };
            name.is_some_and(|name| name == "*" || name == self.name)
        })
    }

    /// Git passes a remote's name to `git fetch`, which may take it for an option or a URL.
    fn has_harmful_remote_name(&self) -> bool {
        self.section == "remote" && !self.subsection.as_deref().is_none_or(is_harmless_url)
    }

    pub(super) fn is_harmless(&self) -> bool {
        if self.has_harmful_remote_name() {
            return false;
        }
        let has_harmless_value = |(key, values): &(&str, &[&str])| {
            self.is(key) && values.iter().any(|value| value.as_bytes() == self.value)
        };
        self.is(HARMLESS)
            || (self.is(URLS) && is_harmless_url(&self.value))
            || HARMLESS_VALUES.iter().any(has_harmless_value)
    }

    /// Returns the value by which settings in the old and new versions of a file are compared. It
    /// omits the name of a branch or remote, because `git branch -m` and `git remote rename` move
    /// the user's keys to another subsection.
    pub(super) fn identity(&self) -> (&str, Option<&[u8]>, &str, &[u8]) {
        let may_move =
            matches!(&*self.section, "branch" | "remote") && !self.has_harmful_remote_name();
        let subsection = self.subsection.as_deref().map(|name| if may_move { b"" } else { name });
        (&self.section, subsection, &self.name, &self.value)
    }
}

/// The key, as `git config` takes it.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subsection = self.subsection.as_deref().map(String::from_utf8_lossy);
        let parts = [Some(&*self.section), subsection.as_deref(), Some(&*self.name)];
        let key: String = Vec::from_iter(parts.into_iter().flatten()).join(".");
        write!(f, "{:?}", String::from_iter(key.chars().take(200)))
    }
}

/// Returns whether git can use `url` without running a third-party remote helper, and without
/// mistaking the URL for a command-line option.
fn is_harmless_url(url: &[u8]) -> bool {
    let is_in_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let (scheme, rest) = url.split_at(url.iter().take_while(is_in_scheme).count());
    let is_known = SCHEMES.iter().any(|known| known.as_bytes() == scheme);
    let needs_helper = rest.starts_with(b"::") || (rest.starts_with(b"://") && !is_known);
    !needs_helper && !url.starts_with(b"-") && !url.iter().any(u8::is_ascii_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn harmful(text: &str) -> Vec<String> {
        let settings = parse(text.as_bytes()).unwrap();
        settings.iter().filter(|it| !it.is_harmless()).map(Setting::to_string).collect()
    }

    #[test]
    fn a_key_is_found_however_it_is_spelled() {
        for text in [
            "[core]\n\tfsmonitor = x\n",
            "[CORE]FSMonitor=x",
            "\u{feff}[user][core] fsmonitor = x\r\n",
            "[core]\n# comment \\\nfsmonitor = x\n",
            "[core]\nbare = a\\\\\nfsmonitor = x\n",
            "[core]\nbare = a ; \\\nfsmonitor = \"false \"\n",
            "[core]\nfsmonitor = false\\\nx\n",
        ] {
            assert_eq!(harmful(text), ["\"core.fsmonitor\""], "{text:?}");
        }
        assert_eq!(harmful("[remote.a \"b\"]\nvcs = x"), ["\"remote.a.b.vcs\""]);
        assert_eq!(harmful("[core \"x\"]\nbare = 1"), ["\"core.x.bare\""]);
        assert_eq!(harmful("[core]\nbare = a\\\nfsmonitor = x\n"), [""; 0]);
    }

    #[test]
    fn a_url_may_not_choose_a_helper() {
        for url in ["https://h/r", "git@h:r.git", "../r", "/srv/r", "ssh://[::1]/r", "origin", "."]
        {
            assert!(is_harmless_url(url.as_bytes()), "{url}");
        }
        for url in ["ext::sh -c x", "hg://h/r", "https::x", "--upload-pack=x", "https://h/\nx"] {
            assert!(!is_harmless_url(url.as_bytes()), "{url}");
        }
    }
}
