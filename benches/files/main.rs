//! The file API beside its peers. Arguments pick groups: `calls`, `policy`, `writers`, `trees`, `scale`, `growth`.

#[cfg(target_os = "linux")]
mod calls;
#[cfg(target_os = "linux")]
mod growth;
#[cfg(target_os = "linux")]
#[path = "../../tests/support/host.rs"]
mod host;
#[cfg(target_os = "linux")]
#[path = "../support/mod.rs"]
mod support;
#[cfg(target_os = "linux")]
mod trees;
#[cfg(target_os = "linux")]
mod writers;

fn main() {
    #[cfg(target_os = "linux")]
    for (group, run) in [
        ("calls", calls::single_calls as fn()),
        ("policy", calls::policy),
        ("writers", writers::writers),
        ("trees", trees::whole_trees),
        ("scale", trees::scale),
        ("growth", growth::growth),
    ] {
        if support::wanted(group) {
            run();
        }
    }
}
