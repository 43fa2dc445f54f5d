//! The file API beside its peers. Arguments pick groups: `calls`, `policy`, `trees`, `scale`.

#[cfg(target_os = "linux")]
mod calls;
#[cfg(target_os = "linux")]
#[path = "../../tests/support/host.rs"]
mod host;
#[cfg(target_os = "linux")]
#[path = "../support/mod.rs"]
mod support;
#[cfg(target_os = "linux")]
mod trees;

fn main() {
    #[cfg(target_os = "linux")]
    for (group, run) in [
        ("calls", calls::single_calls as fn()),
        ("policy", calls::policy),
        ("trees", trees::whole_trees),
        ("scale", trees::scale),
    ] {
        if support::wanted(group) {
            run();
        }
    }
}
