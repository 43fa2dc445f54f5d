//! A tour: files, escapes, a policy and a confined command.
//!
//! `cargo run --example quickstart`

use beneath::{Policy, Sandbox};

fn main() -> beneath::Result<()> {
    let ws = Sandbox::temp()?;
    ws.create_dir_all("notes")?;
    ws.write("notes/today.txt", "hello")?;
    ws.write(".env", "TOKEN=secret")?;
    ws.symlink("..", "up")?;

    let agent = ws.restrict(Policy::new().deny(".env"))?;
    for path in ["notes/../notes/today.txt", "../outside.txt", "up/outside.txt", ".ENV"] {
        match agent.read_to_string(path) {
            Ok(text) => println!("ok       read {path:?}: {text}"),
            Err(error) => println!("refused  {error}"),
        }
    }

    #[cfg(feature = "exec")]
    for script in ["cat notes/today.txt", "cat .env", "cat /etc/shadow"] {
        match agent.shell(script).output() {
            Ok(out) if out.status.success() => {
                println!("ok       sh {script:?}: {}", out.stdout.escape_ascii());
            }
            Ok(out) => {
                println!("refused  sh {script:?}: {}", out.stderr.trim_ascii().escape_ascii())
            }
            // This host cannot hold a command to the policy, so none ran.
            Err(error) => println!("refused  {error}"),
        }
    }
    Ok(())
}
