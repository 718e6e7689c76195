// The dashboard in a real browser, on a real daemon that runs real processes.

import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { after, test } from "node:test";

import { launchBrowser, open, screenshot, sees, startDaemon, until } from "./support.js";

const browser = await launchBrowser();
after(() => browser.close());

const TICKS = 'i=0; while sleep 0.3; do echo "GET /orders/$((i += 1)) 200"; done';
/** Holds some memory, and uses part of a core. */
const WORK = "{ head -c 200M /dev/zero; while sleep 0.1; do head -c 200M /dev/zero; done; } | tail -c 200M";

test("work queues, runs and is preempted, and a log is followed until its work is stopped", async (t) => {
  const daemon = await startDaemon(t);
  assert.equal(JSON.parse(await daemon.wharf("node", "--json")).http, null);
  const page = await open(t, browser, await daemon.wharf("ui"));
  await sees(page, "#allocations", "Nothing has run yet");
  assert.equal(new URL(page.url()).hash, "");
  await screenshot(page, "empty");

  const web = await daemon.submit("--name web --long-lived --cpu 1 --mem 128M", TICKS);
  const batch = await daemon.submit("--name backfill --opportunistic --cpu 2 --mem 640M", WORK);
  await sees(page, `#allocations-${batch}`, /active.*MiB of 640 MiB/);
  await daemon.submit("--name indexer --cpu 0.5 --mem 64M --restart always", "sleep 4; exit 1");
  await daemon.submit("--name migrate --cpu 0.25 --mem 64M", "sleep 3; exit 3");
  await daemon.submit("--name resize --cpu 0.25 --mem 32M --array 1-4%2", "sleep 2");
  await sees(page, "#allocations [role=row]", /migrate.*exit 3/);
  await page.locator("#lanes .mark.restarted").first().waitFor();

  const build = await daemon.submit("--name build --cpu 2 --mem 512M --expect 5m", WORK);
  await sees(page, `#allocations-${batch}`, /queued.*preempted 1×/);
  await sees(page, `#allocations-${build}`, /active.*MiB of 512 MiB/);
  await page.locator(`#lanes .mark.preempted[data-id="${batch}"]`).waitFor();

  const report = await daemon.submit("--name report --cpu 1.5 --mem 256M", "sleep 999");
  await page.click("#tab-queue");
  await sees(page, `#queue-${report}`, /report.*in about.*CPU/);
  await screenshot(page, "queue");
  await page.click("#tab-allocations");

  await page.click(`#allocations-${web}`);
  await sees(page, "#log", "GET /orders/1 200");
  const printed = (await daemon.wharf("logs", web)).split("\n").length;
  await sees(page, "#log", `GET /orders/${printed + 20} 200`);
  await sees(page, "#events", "web running");
  await screenshot(page, "busy");
  await page.emulateMedia({ colorScheme: "dark" });
  await screenshot(page, "busy-dark");

  await page.click("#stop");
  await page.click("#confirm-yes");
  await sees(page, "#detail-state", "stopped");
  await sees(page, "#log-note", "ended");
  assert.equal((await daemon.show(web)).outcome.reason, "stopped");
  assert.equal((await page.textContent("#log")).trim(), await daemon.wharf("logs", web));
  await sees(page, `#allocations-${report}`, "active");

  // A page that was not there at the time shows what happened too.
  const later = await open(t, browser, await daemon.wharf("ui"));
  await later.locator(`#lanes .mark.preempted[data-id="${batch}"]`).waitFor();
  assert.ok(await later.evaluate(() => document.querySelector("#memory polygon.opportunistic.granted").getBBox().height > 0.4));
});

test("the keyboard alone finds, pauses and stops work, and drains the node", async (t) => {
  const daemon = await startDaemon(t);
  const [wanted, other] = [await daemon.submit("--name wanted", "sleep 999"), await daemon.submit("--name other", "sleep 999")];
  const page = await open(t, browser, await daemon.wharf("ui"));
  await sees(page, `#allocations-${wanted}`, "active");
  const press = async (...keys) => {
    for (const key of keys) await page.keyboard.press(key);
  };
  await press("/", ..."want", "Enter", "ArrowDown", "Enter", "p");
  await sees(page, "#detail-state", "paused");
  assert.equal((await daemon.show(wanted)).state, "paused");
  await press("p");
  await sees(page, "#detail-state", "active");
  await press("s", "Escape", "s", "Enter");
  await sees(page, "#detail-state", "stopped");
  assert.equal((await daemon.show(other)).state, "active");

  await press("Escape", "3");
  await sees(page, "#actors-queue", /queue0$/);
  await until("Tab reaches the button", async () => {
    await press("Shift+Tab");
    return page.evaluate(() => document.activeElement.id === "drain");
  });
  await press("Enter", "Enter");
  await sees(page, "#health", "draining");
  await press("Enter");
  await sees(page, "#health", "healthy");
});

test("commands, tags and logs show as text", async (t) => {
  const daemon = await startDaemon(t);
  const markup = "<img/src=x/onerror=document.title=1><b>bold</b>";
  const id = await daemon.submit(`--tag ${markup}`, `echo "${markup}"; printf '\\033[31mred\\033[0m \\0 \\377 日本語\\n'`);
  const page = await open(t, browser, await daemon.wharf("ui"));
  await page.click(`#allocations-${id}`);
  await sees(page, "#log-note", "ended");
  assert.equal(await page.textContent("#log"), `${markup}\nred ␀ \ufffd 日本語\n`);
  for (const place of ["#facts", "#containers", `#allocations-${id}`]) await sees(page, place, markup);
  assert.equal(await page.locator("main img, #detail img").count(), 0);
});

test("a link works once, and no other site or port can use the session", async (t) => {
  const daemon = await startDaemon(t, "--listen", "127.0.0.1:0");
  const id = await daemon.submit("--name private", "sleep 999");
  const link = await daemon.wharf("ui");
  const { origin, port } = new URL(link);
  assert.equal(origin, JSON.parse(await daemon.wharf("node", "--json")).http);
  const page = await open(t, browser, link);
  await sees(page, `#allocations-${id}`, "active");
  await page.reload();
  await sees(page, `#allocations-${id}`, "active");
  const second = await open(t, browser, link);
  await sees(second, "#signed-out", "has been used");
  await screenshot(second, "signed-out");

  const heard = [];
  const neighbour = createServer((request, response) => {
    heard.push(request.headers.cookie, request.headers.authorization);
    response.setHeader("content-type", "text/html").end(`<iframe src="${origin}/"></iframe>`);
  });
  await once(neighbour.listen(0, "127.0.0.1"), "listening");
  t.after(() => neighbour.close().closeAllConnections());
  const tab = await page.context().newPage();
  await tab.goto(`http://127.0.0.1:${neighbour.address().port}/`);
  assert.deepEqual(heard.filter(Boolean), []);
  assert.equal(await tab.frames()[1].locator("#app").count(), 0);
  const read = await tab.evaluate(async ([origin, id]) => {
    await fetch(`${origin}/v1/allocations/${id}/pause`, { method: "POST", mode: "no-cors", credentials: "include" });
    const reply = await fetch(`${origin}/v1/allocations`, { credentials: "include" }).catch(() => null);
    return [reply?.status ?? null, sessionStorage.length];
  }, [origin, id]);
  assert.deepEqual(read, [null, 0]);
  assert.equal((await daemon.show(id)).state, "active");

  assert.equal((await tab.goto(`http://rebound.test:${port}/`)).status(), 403);
  assert.equal(await tab.evaluate(async () => (await fetch("/v1/allocations")).status), 401);

  await page.bringToFront();
  await daemon.wharf("token", "rotate");
  await sees(page, "#signed-out", "This session has ended");
});

test("ten thousand rows are all within reach, and only those in sight are drawn", async (t) => {
  const daemon = await startDaemon(t);
  await daemon.wharf("reserve", "-d", "--cpu", "4");
  const job = Array.from({ length: 10_000 }, (_, n) => `[[allocations]]\nname = "row-${n}"\ncontainers = [{ command = ["true"] }]\n`);
  await writeFile(join(daemon.directory, "job.toml"), job.join(""));
  await daemon.wharf("submit", "-f", "job.toml");
  const page = await open(t, browser, await daemon.wharf("ui"));
  await sees(page, "#tab-allocations", "10,001");
  assert.ok((await page.locator("#allocations [role=row]").count()) < 50);
  await page.keyboard.press("1");
  await page.keyboard.press("End");
  await sees(page, "#allocations [role=row]", /row-0queued/);
  await screenshot(page, "many");
  await page.selectOption("#show", "granted");
  await sees(page, "#list-note", /^1 shown/);
  await page.selectOption("#show", "all");
  await page.fill("#filter", "row-4321");
  await sees(page, "#list-note", /^1 shown/);
  await sees(page, "#allocations [role=row]", "row-4321");
});
