//! Not written yet.

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn main(_: Args) -> Result<std::process::ExitCode, Box<dyn std::error::Error>> {
    Err("not written yet".into())
}
