//! Tells an archive's format from its contents, and reads it with that format's reader.

use std::io::{self, BufReader, Read};

use super::codec::Codec;
use super::input::{BUFFER_SIZE, Monitor, Monitored, ReadSeek, unknown_format};
use super::queue::Producer;
use super::{Error, ErrorKind, Limit, Result, tar, zip};
use crate::Sandbox;

enum Format {
    Tar(Option<Codec>),
    Zip,
    Unknown,
}

/// Reads the first block, and gives it back with the format that it shows.
fn detect(input: &mut dyn Read) -> Result<(Format, Vec<u8>)> {
    let mut head = Vec::new();
    input.take(tar::BLOCK).read_to_end(&mut head).map_err(Error::read)?;
    // Tar comes first, since it starts with a file's name, which can look like any magic number.
    let format = if tar::starts_archive(&head) {
        Format::Tar(None)
    } else if let Some(codec) = Codec::detect(&head) {
        Format::Tar(Some(codec))
    } else if zip::starts_archive(&head) {
        Format::Zip
    } else {
        Format::Unknown
    };
    Ok((format, head))
}

pub(super) fn read_seekable(
    input: &mut dyn ReadSeek,
    monitor: &Monitor,
    out: &mut Producer<'_>,
) -> Result<()> {
    let Ok(start) = input.stream_position() else { return read_stream(input, monitor, out) };
    let mut input = Monitored(input, monitor);
    match detect(&mut input)? {
        (Format::Tar(codec), head) => read_tar(&mut head.chain(input), codec, out),
        // A zip archive may follow a program, as a self-extracting one does.
        (Format::Zip | Format::Unknown, _) => zip::read(&mut input, start, monitor, out),
    }
}

pub(super) fn read_stream(
    input: &mut dyn Read,
    monitor: &Monitor,
    out: &mut Producer<'_>,
) -> Result<()> {
    let mut input = Monitored(input, monitor);
    match detect(&mut input)? {
        (Format::Tar(codec), head) => read_tar(&mut head.chain(input), codec, out),
        (Format::Zip, head) => {
            let mut size = out.options.limits.overhead_budget();
            let mut input = head.chain(input).take(size.left().saturating_add(1));
            let (_folder, mut copy, len) = copy_to_temp(&mut input).map_err(|error| {
                let why = format_args!("cannot copy the zip archive to a temporary file: {error}");
                Error::new(ErrorKind::Write(error.kind()), why)
            })?;
            size.spend(len).map_err(|_| out.options.limits.budget(Limit::Bytes).exceeded())?;
            zip::read(&mut Monitored(&mut copy, monitor), 0, monitor, out)
        }
        (Format::Unknown, _) => Err(unknown_format()),
    }
}

fn copy_to_temp(input: &mut dyn Read) -> io::Result<(Sandbox, crate::File, u64)> {
    let folder = Sandbox::temp()?;
    let mut file = folder.tempfile()?;
    let len = io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, input), &mut file)?;
    Ok((folder, file, len))
}

fn read_tar(input: &mut dyn Read, codec: Option<Codec>, out: &mut Producer<'_>) -> Result<()> {
    let mut input = BufReader::with_capacity(BUFFER_SIZE, input);
    let Some(codec) = codec else { return tar::read(&mut input, out) };
    let decoder = codec.decoder(&mut input, out.options.limits);
    tar::read(&mut BufReader::with_capacity(BUFFER_SIZE, decoder), out)
}
