// The live view of the server, and its list of models.

import { $, call, clone, whole } from "./common.js";

const POLL_MS = 500;
const RATE_POINTS = 120;
const RATE_SPAN = 4; // Polls over which a rate is averaged.
const POOL_TILES = 256;

export const server = { context: Infinity }; // In tokens, once /status has told it.

class Rate {
  constructor(id) {
    this.label = $(id);
    this.chart = this.label.closest("figure");
    this.counts = [];
    this.rates = Array(RATE_POINTS).fill(0);
  }

  add(count) {
    const now = performance.now() / 1000;
    this.counts = [...this.counts.slice(-RATE_SPAN), { count, at: now }];
    const [first] = this.counts;
    const rate = Math.max(0, (count - first.count) / (now - first.at) || 0);
    this.rates = [...this.rates.slice(1), rate];
    this.label.textContent = whole(rate);
    const top = Math.max(1, ...this.rates);
    const points = this.rates.map((value, x) => `${x},${40 - (38 * value) / top}`).join(" ");
    this.chart.querySelector("polyline").setAttribute("points", points);
    this.chart.querySelector("polygon").setAttribute("points", `0,40 ${points} ${RATE_POINTS - 1},40`);
  }
}

const generatedRate = new Rate("generated-rate");
const promptRate = new Rate("prompt-rate");

function children(parent, count, make) {
  if (parent.children.length !== count) parent.replaceChildren(...Array.from({ length: count }, make));
  return [...parent.children];
}

function showPool({ pages, pages_used: used, pages_cached: cached }) {
  const tiles = children($("pool"), Math.min(pages, POOL_TILES), () => document.createElement("i"));
  tiles.forEach((tile, index) => {
    const page = (index * pages) / tiles.length;
    tile.className = page < used ? "used" : page < used + cached ? "cached" : "";
  });
  $("pool-summary").textContent = `${whole(pages)} pages of 64 tokens`;
  $("pages-used").textContent = whole(used);
  $("pages-cached").textContent = whole(cached);
  $("pages-free").textContent = whole(pages - used - cached);
}

function showSlot(element, slot) {
  const [phase, count] = element.children;
  if (!slot) {
    element.removeAttribute("class");
    [phase.textContent, count.textContent] = ["idle", ""];
    return;
  }
  const done = `${Math.min(100, Math.floor((100 * slot.position) / slot.prompt_tokens))}%`;
  element.className = slot.decoding ? "decoding" : "reading";
  element.style.setProperty("--done", done);
  phase.textContent = slot.decoding ? "generating" : "prompt";
  count.textContent = slot.decoding ? whole(slot.generated_tokens) : done;
}

function showStatus(status) {
  const { slots } = status;
  server.context = status.context;
  const name = $("models").hidden ? `${status.model} · ` : "";
  $("model").textContent = `${name}context of ${whole(status.context)} tokens`;
  generatedRate.add(status.generated_tokens);
  promptRate.add(status.prompt_tokens_computed);
  showPool(status);
  children($("slots"), slots.length, () => clone("slot")).forEach((li, i) => showSlot(li, slots[i]));
  const busy = slots.filter(Boolean).length;
  $("slots-summary").textContent = `${busy} of ${slots.length} running, ${whole(status.queued)} waiting`;
}

function showState(state) {
  if ($("state").textContent !== state) $("state").textContent = state;
  $("state").classList.toggle("live", state === "live");
  document.querySelector("aside").classList.toggle("stale", state !== "live");
}

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(10000) })).json();

// Only a server with several models gives them a status.
async function listModels() {
  const { data } = await get("v1/models");
  const picker = $("models");
  const wanted = picker.value || data.find((model) => model.status?.value === "loaded")?.id;
  picker.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === wanted)));
  picker.hidden = !data[0]?.status;
}

// As a request's field.
export const chosenModel = () => ($("models").hidden ? {} : { model: $("models").value });

let listed = false;
let refusedKey = null; // It is not tried again: each try would be a line in the server's log.

async function poll() {
  const key = $("key").value;
  try {
    if (!document.hidden && key !== refusedKey) {
      if (!listed) await listModels();
      listed = true;
      const status = await get(`status?${new URLSearchParams(chosenModel())}`);
      refusedKey = null;
      if (status.slots) showStatus(status);
      else $("model").textContent = "";
      showState(status.state ?? "live");
    }
  } catch ({ status }) {
    listed = false;
    if (status === 401) refusedKey = key;
    showState({ 401: key ? "wrong key" : "needs a key", 503: "not ready" }[status] ?? "offline");
  }
  setTimeout(poll, POLL_MS);
}

poll();
