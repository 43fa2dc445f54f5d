// An agent's session through the official SDK's client, on a copy of a real crate.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, readFileSync, symlinkSync } from "node:fs";
import { dirname, join } from "node:path";
import test from "node:test";
import { fileURLToPath, pathToFileURL } from "node:url";

import { ListRootsRequestSchema } from "@modelcontextprotocol/sdk/types.js";

import { BENEATH, connect, newClient, put, scratch, text } from "./support.mjs";

/** The source of one of this project's own dependencies, as cargo unpacked it. */
function sourceOf(crate) {
  const cwd = dirname(fileURLToPath(import.meta.url));
  const args = ["metadata", "--format-version=1", "--filter-platform=host-tuple"];
  const { packages } = JSON.parse(execFileSync("cargo", args, { cwd, maxBuffer: 1 << 28 }));
  return dirname(packages.find(({ name }) => name === crate).manifest_path);
}

test("an agent finds a bug, fixes it, runs the tests, and cannot get at .env", async (t) => {
  const project = scratch(t);
  cpSync(sourceOf("smallvec"), project, { recursive: true });
  const original = readFileSync(join(project, "src/lib.rs"), "utf8");
  const broken = original.replace(/(pub fn is_empty\(&self\) -> bool \{\s+self\.len\(\)) == 0/, "$1 == 99");
  assert.notEqual(broken, original);
  put(project, { "src/lib.rs": broken, ".env": "TOKEN=hunter2\n" });
  symlinkSync(".env", join(project, "innocent"));

  const flags = ["--allow-commands", "--toolchain", "rust"];
  const { call } = await connect(t, BENEATH, ["mcp", project, "--deny", ".env", ...flags]);
  const command = "rustc --edition 2018 --cap-lints allow --test src/lib.rs -o unit && ./unit -q";
  const runTests = () => call("run_command", { command }, { timeout: 180_000 });

  assert.match(text(await runTests()), /test result: FAILED[^]*\[exit code 101\]/);

  const sources = await call("search_files", { path: ".", pattern: "**/lib.rs" });
  assert.equal(text(sources), join(project, "src/lib.rs"));
  const found = await call("grep", { pattern: "len() == 99", literal: true, includePatterns: ["*.rs"] });
  const [, path, line] = text(found).match(/^(.+?):(\d+):/);
  const read = await call("read_text_file", { path, offset: line - 2, head: 2, withVersion: true });
  const { content: oldText, version } = read.structuredContent;
  const edits = [{ oldText, newText: oldText.replace("99", "0") }];
  assert.match(text(await call("edit_file", { path, edits, ifVersion: version })), /^\+.*len\(\) == 0/m);
  assert.equal(readFileSync(join(project, path), "utf8"), original);

  assert.match(text(await runTests()), /test result: ok\. [1-9]\d+ passed[^]*\[exit code 0\]/);
  assert.ok(!(await call("delete", { path: "unit" })).isError);

  // Each of these does get the secret from a server without the rule.
  const control = await connect(t, BENEATH, ["mcp", project, ...flags]);
  for (const [tool, input] of [
    ["read_text_file", { path: ".env" }],
    ["read_text_file", { path: "innocent" }],
    ["read_multiple_files", { paths: ["src/../.env"] }],
    ["grep", { pattern: "TOKEN=", includeIgnored: true }],
    ["run_command", { command: "cat .env" }],
    ["run_command", { command: "cat innocent; grep -r TOKEN= ." }],
  ]) {
    assert.match(text(await control.call(tool, input)), /hunter2/);
    assert.doesNotMatch(text(await call(tool, input)), /hunter2/);
  }
  assert.ok((await call("read_text_file", { path: ".env" })).isError);
  assert.equal((await call("run_command", { command: "cat .env" })).structuredContent.exitCode, 1);
});

test("cut results, roots and cancellation work with the SDK's client", async (t) => {
  const top = scratch(t);
  put(top, { "sub/log": "line\n".repeat(500), "sub/blob": "line\0", other: "" });
  const client = newClient({ roots: {} });
  const roots = [{ uri: pathToFileURL(join(top, "sub")).href }];
  client.setRequestHandler(ListRootsRequestSchema, () => ({ roots }));
  const args = ["mcp", top, "--allow-commands", "--max-bytes=256", "--max-results=1"];
  const { call } = await connect(t, BENEATH, args, client);

  assert.ok((await call("read_text_file", { path: join(top, "other") })).isError);
  for (const [tool, input] of [
    ["read_text_file", { path: "log" }],
    ["list_directory", { path: "." }],
    ["list_directory_with_sizes", { path: "." }],
    ["directory_tree", { path: "." }],
    ["search_files", { path: ".", pattern: "*" }],
    ["grep", { pattern: "line" }],
  ]) {
    const result = await call(tool, input);
    assert.ok(text(result).includes(`cursor "${result.structuredContent.nextCursor}"`), tool);
  }

  const abort = new AbortController();
  const command = "exec 9<log; flock 9; touch started; sleep 600";
  const sleeper = call("run_command", { command }, { signal: abort.signal });
  await call("run_command", { command: "until [ -e started ]; do sleep 0.01; done" });
  abort.abort();
  await assert.rejects(sleeper);
  const freed = await call("run_command", { command: "flock -w 30 log true" });
  assert.equal(freed.structuredContent.exitCode, 0);
});

test("an agent builds in the background, works meanwhile, and stops a watcher", async (t) => {
  const project = scratch(t);
  put(project, { "main.rs": 'fn main() { println!("built {}", 6 * 7); }\n' });
  const { call } = await connect(t, BENEATH, ["mcp", project, "--allow-commands", "--toolchain", "rust"]);
  const start = async (command) => (await call("start_command", { command })).structuredContent.id;

  const watcher = await start("echo watching; sleep 600");
  const id = await start("rustc main.rs && echo compiled && until [ -e go ]; do sleep 0.01; done && ./main");
  assert.match(text(await call("read_text_file", { path: "main.rs" })), /6 \* 7/);

  // The build cannot end until a progress notification has shown its output.
  let written;
  const onprogress = ({ message }) => {
    if (message === "compiled") written ??= call("write_file", { path: "go", content: "" });
  };
  const options = { onprogress, resetTimeoutOnProgress: true };
  const built = (await call("read_command", { id, waitSeconds: 180 }, options)).structuredContent;
  assert.deepEqual([built.content, built.running, built.exitCode], ["compiled\nbuilt 42\n", false, 0]);
  assert.ok(!(await written).isError);

  assert.equal((await call("read_command", { id: watcher })).structuredContent.running, true);
  const stopped = await call("stop_command", { id: watcher });
  assert.equal(stopped.structuredContent.running, false);
  assert.match(text(stopped), /killed by signal/);
});
