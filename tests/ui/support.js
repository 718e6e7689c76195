// A daemon in a directory of its own, and a browser that notes anything a page should not do.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { chromium } from "playwright-core";

const PATIENCE = 90_000;

export async function until(what, condition) {
  for (const began = Date.now(); Date.now() - began < PATIENCE; await sleep(100)) {
    const value = await condition();
    if (value) return value;
  }
  assert.fail(`gave up waiting until ${what}`);
}

/** Starts a daemon of 4 CPUs and 1 GiB that ends with the test. */
export async function startDaemon(test, ...flags) {
  const directory = await mkdtemp(join(tmpdir(), "wharf-ui-"));
  const env = { PATH: process.env.PATH, HOME: directory, WHARF_STATE_DIR: join(directory, "state"), WHARF_CONFIG: join(directory, "config.toml") };
  await writeFile(env.WHARF_CONFIG, "");
  const child = spawn(process.env.WHARF, ["daemon", "--cpu", "4", "--mem", "1G", "--set", "log_level=error", ...flags], { env, stdio: "ignore" });
  const exited = once(child, "exit");
  const wharf = async (...words) => (await promisify(execFile)(process.env.WHARF, words, { env, cwd: directory })).stdout.trim();
  test.after(async () => {
    await wharf("shutdown", "--stop-all").catch(() => child.kill("SIGKILL"));
    await exited;
    await rm(directory, { recursive: true });
  });
  await until("the daemon answers", () => wharf("node").catch(() => false));
  return {
    wharf,
    directory,
    submit: (options, script) => wharf("submit", ...options.split(" "), "--", "sh", "-c", script),
    show: async (id) => JSON.parse(await wharf("show", id, "--json")),
  };
}

export const launchBrowser = () =>
  chromium.launch({
    executablePath: process.env.CHROMIUM,
    args: [
      ...["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
      // One name leads to loopback, as in DNS rebinding. No other is looked up.
      "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });

/** Opens a link in a fresh profile. The test fails on a script error, a breach of the policy or an outside request. */
export async function open(test, browser, link) {
  const context = await browser.newContext({ viewport: { width: 1440, height: 900 } });
  context.setDefaultTimeout(PATIENCE);
  const [page, faults] = [await context.newPage(), []];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Content Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin === new URL(link).origin || faults.push(request.url()));
  test.after(() => context.close());
  test.after(() => assert.deepEqual(faults, []));
  await page.goto(link);
  return page;
}

/** Waits until something that matches `selector` shows `text`. */
export const sees = (page, selector, text) => page.locator(selector).filter({ hasText: text }).first().waitFor();

export const screenshot = (page, name) => page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
